//! Rounds in which one or two ranks of a working group are killed, and the others shrink it and go on.
//! `WARPRING_SHRINK_ROUNDS` says how many.

use std::time::Duration;

use warpring::{Error, Op, Result};

use super::collectives::{Call, Rank};
use super::*;

impl Rank {
    /// Shrinks the group that its calls use. Gives the old ranks, and the last collective that they completed.
    pub fn shrink(&mut self, stalled: &[usize]) -> Result<(Vec<usize>, u64)> {
        let Some((group, _)) = &mut self.gpu else {
            self.host = self.host.shrink_without(stalled, self.timeout)?;
            return Ok((self.host.old_ranks().into(), self.host.last_completed()));
        };
        *group = group.shrink_without(stalled, self.timeout)?;
        Ok((group.old_ranks().into(), group.last_completed()))
    }
}

/// In the order of their deaths.
fn victims_of(round: u64, size: usize) -> Vec<usize> {
    let (mut random, mut ranks) = (fastrand::Rng::with_seed(round), Vec::from_iter(0..size));
    random.shuffle(&mut ranks);
    ranks[..random.usize(1..=2)].into()
}

/// Says who was left after each shrink and what they had completed, and then this rank's own count at the last.
fn play_round(mut member: Rank, slot: usize, size: usize, survivors: usize) -> String {
    let (mut slots, mut history, mut own_count) = (Vec::from_iter(0..size), Vec::new(), 0);
    loop {
        let mut completed = 0;
        let error = loop {
            let len = [1, 700, 9000, 100_000][completed as usize % 4];
            let value = |slot: usize, at: usize| (at as u32 ^ completed as u32).wrapping_mul(2 * slot as u32 + 1);
            match member.call(Call::AllReduce(Op::Sum), (0..len).map(|at| value(slot, at)).collect(), &[]) {
                Ok(sums) => {
                    let sum = |at| slots.iter().fold(0u32, |sum, &slot| sum.wrapping_add(value(slot, at)));
                    assert!(sums.into_iter().eq((0..len).map(sum)), "a wrong sum among {slots:?}");
                }
                Err(error) => break error,
            }
            completed += 1;
            if slots.len() == survivors && completed == 4 {
                return format!("{history:?};{own_count}");
            }
        };
        assert!(matches!(error, Error::PeerDied { rank: Some(_), .. }), "{error}");
        let (old_ranks, last_completed) = member.shrink(&[]).unwrap();
        assert!(last_completed <= completed);
        (slots, own_count) = (old_ranks.iter().map(|&old| slots[old]).collect(), completed - last_completed);
        history.push((slots.clone(), last_completed));
    }
}

pub fn kill_and_shrink(size: usize, on_gpu: bool, default_rounds: u64) {
    let rounds = setting("WARPRING_SHRINK_ROUNDS", default_rounds);
    let scene = Scene::lasting(Duration::from_secs(120 + 5 * rounds));
    let role = scene.role(|argument| {
        let (slot, first) = argument.split_once(' ').unwrap();
        let (slot, mut baseline) = (slot.parse().unwrap(), None);
        for round in first.parse().unwrap()..rounds {
            let member = Rank::join(&scene.name(&round.to_string()), slot, size, on_gpu);
            say("joined");
            say(play_round(member, slot, size, size - victims_of(round, size).len()));
            pause();
            let held = (ring_resources(), std::fs::read_dir("/proc/self/fd").unwrap().count());
            // The driver keeps a descriptor or two of its own, the first time that it needs them.
            let (resources, descriptors) = *baseline.get_or_insert(held);
            assert!(held.0 == resources && held.1 <= descriptors + 4 * usize::from(on_gpu), "{held:?} {baseline:?}");
        }
    });
    let start = |slot: usize, round: u64| Some(role.start_at(slot, format!("{slot} {round}")));
    let mut ranks = Vec::from_iter((0..size).map(|slot| start(slot, 0)));
    for round in 0..rounds {
        ranks.iter_mut().flatten().for_each(|rank| assert_eq!(rank.hear(), "joined"));
        let victims = victims_of(round, size);
        for &victim in &victims {
            let longest = if on_gpu { 60_000 } else { 8000 };
            std::thread::sleep(Duration::from_micros(fastrand::u64(..longest)));
            ranks[victim].take().unwrap().kill();
        }
        let reports = Vec::from_iter(ranks.iter_mut().flatten().map(Peer::hear));
        let (histories, leads): (Vec<_>, Vec<_>) = reports.iter().map(|report| report.split_once(';').unwrap()).unzip();
        let survivors = Vec::from_iter((0..size).filter(|slot| !victims.contains(slot)));
        assert!(histories.iter().all(|history| *history == histories[0]), "round {round}: {reports:?}");
        assert!(histories[0].contains(&format!("({survivors:?}, ")), "round {round}: {reports:?}");
        assert!(leads.contains(&"0"), "round {round}: every rank had completed more than it was told: {reports:?}");
        ranks.iter_mut().flatten().for_each(Peer::nudge);
        victims.into_iter().for_each(|slot| ranks[slot] = start(slot, round + 1));
    }
    ranks.into_iter().flatten().for_each(Peer::finish);
}

/// Rank 1 is stopped, is waited for, is dropped, and wakes. Rank 3 lets go of the group instead of shrinking it.
pub fn drop_a_stalled_rank(on_gpu: bool) {
    let scene = Scene::new();
    let role = scene.role(|rank| {
        let rank: usize = rank.parse().unwrap();
        let mut member = Rank::join(&scene.name("g"), rank, 4, on_gpu);
        let sum = |member: &mut Rank| member.call(Call::AllReduce(Op::Sum), vec![1u32 << rank; 50_000], &[]);
        assert!(sum(&mut member).unwrap().iter().all(|&sum| sum == 0b1111));
        say("summed");
        pause();
        match rank {
            1 => {
                assert!(sum(&mut member).is_err() || sum(&mut member).is_err());
                crate::fails!(member.shrink(&[]), Closed, "dropped rank 1");
            }
            3 => {
                drop(member);
                pause();
            }
            _ => {
                member.timeout = Duration::from_millis(300);
                assert!(sum(&mut member).is_err());
                // Rank 3 may be slow to go too.
                crate::fails!(member.shrink(&[]), TimedOut, "waiting for rank 1");
                member.timeout = LONG;
                say("waited");
                pause();
                assert_eq!(member.shrink(if rank == 2 { &[1] } else { &[] }).unwrap(), (vec![0, 2], 1));
                say("shrunk");
                (0..200).for_each(|_| assert!(sum(&mut member).unwrap().iter().all(|&sum| sum == 0b101)));
            }
        }
    });
    let mut ranks = Vec::from_iter((0..4).map(|rank| role.start_at(rank, rank)));
    ranks.iter_mut().for_each(|rank| assert_eq!(rank.hear(), "summed"));
    ranks[1].stop();
    ranks.iter_mut().for_each(Peer::nudge);
    [0, 2].into_iter().for_each(|rank| assert_eq!(ranks[rank].hear(), "waited"));
    [0, 2].into_iter().for_each(|rank| ranks[rank].nudge());
    [0, 2].into_iter().for_each(|rank| assert_eq!(ranks[rank].hear(), "shrunk"));
    ranks[1].signal(nix::sys::signal::Signal::SIGCONT);
    ranks.into_iter().for_each(Peer::finish);
}
