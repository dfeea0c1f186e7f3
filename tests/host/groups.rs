//! Groups on the CPU.

use std::os::fd::AsRawFd;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use warpring::bindings::{Communicator, GroupOptions, Member};
use warpring::{Error, Group, Op};

use crate::common::collectives::*;
use crate::common::*;
use crate::fails;

#[test]
fn every_collective_gives_every_rank_the_same_right_bits() {
    on_every_rank(&[1, 2, 3, 8], false, |join| {
        let mut group = join();
        [0, 1, 1001, 64 << 10, 140_001].into_iter().for_each(|len| moves(&mut group, len));
        if group.place().1 > 1 {
            sends(&mut group);
        }
    });
}

#[test]
fn every_operation_works_on_every_type() {
    on_every_rank(&[2, 3], false, |join| {
        let mut group = join();
        [5, 40_003].into_iter().for_each(|len| operations(&mut group, len));
    });
}

#[test]
fn a_reduction_of_many_pieces_keeps_each_in_its_place() {
    on_every_rank(&[2, 3], false, |join| {
        let mut group = join();
        let (rank, size) = group.place();
        // Whole pieces only, and then a short one too. The period divides no piece.
        for len in [size << 18, (size << 18) + 33] {
            let ramp = |times: usize| (0..len).map(|at| (at % 1021 * times) as u16).collect::<Vec<_>>();
            group.expect(Call::AllReduce(Op::Sum), ramp(rank + 1), &[], &ramp(size * (size + 1) / 2));
            group.expect(Call::AllReduce(Op::Max), ramp(rank + 1), &[], &ramp(size));
        }
    });
}

#[test]
fn narrow_types_accumulate_widely_and_bad_arguments_harm_nothing() {
    on_every_rank(&[3], false, |join| {
        let mut group = join();
        edges_of_the_numbers(&mut group);
        bad_arguments(&mut group);
    });
}

#[test]
fn a_rank_that_calls_something_else_is_named_to_all() {
    on_every_rank(&[3], false, disagreements);
}

#[test]
fn a_late_rank_is_named_to_all() {
    on_every_rank(&[3], false, a_late_rank);
}

#[test]
fn a_killed_rank_is_named_to_all() {
    a_killed_rank_is_named(3, false);
}

#[test]
fn a_rank_may_leave_once_its_own_part_is_done() {
    on_every_rank(&[3], false, |join| {
        let mut group = join();
        let (rank, long) = (group.place().0, vec![7u8; 4 << 20]);
        let counts =
            |peer: usize| (0..3).map(|other| if rank + other == 1 && other == peer { long.len() } else { 0 }).collect();
        let own = if rank < 2 { &long[..] } else { &[] };
        group.expect(Call::AllToAll(counts(rank ^ 1), counts(rank ^ 1)), vec![0; own.len()], own, own);
        if rank == 0 {
            fails!(group.call(Call::Recv(2), vec![0u8], &[]), Closed, "rank 2");
        }
    });
}

#[test]
fn a_join_that_cannot_work_says_why() {
    let scene = Scene::new();
    fails!(Group::join("g", 0, 9, LONG), Limit, "ranks");
    fails!(Group::join("g", 2, 2, LONG), Invalid, "no rank 2");
    fails!(Group::join(&scene.name("g"), 0, 2, SHORT), TimedOut, "rank 1 of 2 to join");
    fails!(Group::join(&scene.name("g"), 1, 2, SHORT), TimedOut, "rank 0 of 2 to join");
    let name = &scene.name("g");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            fails!(Group::join(name, 1, 3, LONG), Disagreement, "rank 0 counts 2 ranks, and rank 1 counts 3")
        });
        fails!(Group::join(name, 0, 2, LONG), Disagreement, "rank 1 counts 3 ranks, and rank 0 counts 2");
    });
}

#[test]
fn a_rank_that_never_comes_is_named_to_those_on_both_sides_of_it() {
    let scene = Scene::new();
    let name = &scene.name("g");
    std::thread::scope(|scope| {
        for rank in [0, 2, 3] {
            scope.spawn(move || fails!(Group::join(name, rank, 4, 30 * SHORT), TimedOut, "rank 1 of 4 to join"));
        }
    });
}

#[test]
fn a_rank_that_dies_or_times_out_while_connecting_is_named_to_all_who_have_come() {
    let scene = Scene::new();
    let name = &scene.name("g");
    let role = scene.role(|_| _ = Group::join(name, 1, 4, LONG));
    // Rank 3 never comes. A pair's name goes once its lower rank has accepted.
    let await_name = |pair: &str, is_there: bool| {
        while std::fs::exists(format!("{name}.{pair}.all")).unwrap() != is_there {
            std::thread::sleep(SHORT / 10);
        }
    };
    for is_killed in [true, false] {
        std::thread::scope(|scope| {
            for (rank, pair) in [(0, "0-3"), (2, "2-3")] {
                scope.spawn(move || match is_killed {
                    true => fails!(Group::join(name, rank, 4, LONG), PeerDied, "rank 1 died"),
                    false => fails!(Group::join(name, rank, 4, LONG), TimedOut, "to join"),
                });
                await_name(pair, true);
            }
            await_name("0-2", false);
            if is_killed {
                let victim = role.start("");
                await_name("0-1", false);
                victim.kill();
            } else {
                fails!(Group::join(name, 1, 4, 30 * SHORT), TimedOut, "to join");
            }
        });
    }
}

#[test]
fn a_group_of_eight_costs_a_rank_seven_descriptors_and_gives_all_back() {
    on_every_rank(&[8], false, |join| {
        let before = open_descriptors();
        let mut first = join();
        // The monitor has one of its own, and so have the logs.
        assert_eq!(open_descriptors(), before + 9);
        let mut second = join();
        assert_eq!(open_descriptors(), before + 16);
        // No rank offers a ring or leaves before all have counted.
        second.host.barrier(LONG).unwrap();
        [&mut first, &mut second].into_iter().for_each(sends);
        drop((first, second));
        assert_eq!((open_descriptors(), ring_resources()), (before + 1, (0, 0)));
    });
}

#[test]
fn running_out_of_descriptors_at_any_step_of_a_join_is_an_error_that_says_so() {
    let scene = Scene::new();
    let role = scene.role(|part| {
        let (rank, spare) = part.split_once(' ').unwrap();
        let (rank, (usual, most)) = (rank.parse().unwrap(), getrlimit(Resource::RLIMIT_NOFILE).unwrap());
        // The limit bounds a descriptor's number, and the lowest free number is always taken.
        let limit = spare.parse().map_or(usual, |spare: usize| {
            let probes: Vec<_> = (0..=spare).map(|_| std::fs::File::open("/dev/null").unwrap()).collect();
            probes[spare].as_raw_fd() as u64
        });
        setrlimit(Resource::RLIMIT_NOFILE, limit, most).unwrap();
        let joined = Group::join(&scene.name("g"), rank, 2, LONG);
        if let (Err(error), true) = (&joined, limit < usual) {
            assert!(error.to_string().contains("Too many open files"), "{error}");
        }
        say(joined.is_ok());
    });
    for short in 0..2 {
        let joins = |spare: &usize| {
            let peer = role.start(format!("{} any", 1 - short));
            let has_joined = role.start(format!("{short} {spare}")).hear() == "true";
            peer.signal(Signal::SIGKILL);
            has_joined
        };
        let needed = (0..12).find(joins);
        assert!(needed.is_some_and(|needed| needed > 2), "rank {short} needed {needed:?}");
    }
}

#[test]
fn a_failed_collective_leaves_send_and_recv_working() {
    on_every_rank(&[2], false, |join| {
        let mut group = join();
        let rank = group.place().0;
        fails!(group.call(Call::Broadcast(rank), vec![0u8], &[]), Disagreement);
        group.expect(Call::Send(1 - rank), vec![], &[rank as u8], &[]);
        group.expect(Call::Recv(1 - rank), vec![9], &[], &[1 - rank as u8]);
    });
}

#[test]
fn a_new_group_maps_no_ring_and_its_errors_give_global_ranks() {
    let scene = Scene::new();
    let join = |rank| {
        let member = Member::new(&scene.name("g"), rank, 2).unwrap().with_global_ranks(vec![0, 5]);
        Communicator::join(member, GroupOptions::on(None).unwrap(), LONG).unwrap()
    };
    let role = scene.role(|rank| {
        let mut group = join(rank.parse().unwrap());
        // The page, two inboxes and two logs.
        assert_eq!(ring_resources().1, 5);
        if rank == "1" {
            return group.abort();
        }
        eventually("a cause", || group.mesh().first_cause().is_some());
        assert!(matches!(group.mesh().first_cause(), Some(Error::PeerDied { rank: Some(1), .. })));
        fails!(Err::<(), _>(group.mesh().give_up()), PeerDied, "rank 1 (global rank 5) failed or gave up");
    });
    [0, 1].map(|rank| role.start(rank)).into_iter().for_each(Peer::finish);
}

#[test]
fn a_death_is_named_before_a_rank_that_left_because_of_it() {
    let scene = Scene::new();
    let role = scene.role(|rank| {
        let mut group = Rank::join(&scene.name("g"), rank.parse().unwrap(), 3, false);
        say("joined");
        if rank == "1" {
            return fails!(group.call(Call::Recv(2), vec![0u8], &[]), PeerDied, "rank 2");
        }
        pause();
    });
    let (mut witness, mut victim) = (role.start(1), role.start(2));
    let mut group = Group::join(&scene.name("g"), 0, 3, LONG).unwrap();
    _ = (witness.hear(), victim.hear());
    victim.kill();
    witness.finish();
    fails!(group.recv(2, &mut [0u8], LONG), PeerDied);
    fails!(group.barrier(LONG), PeerDied, "rank 2 died");
}

#[test]
fn a_death_is_named_to_a_rank_that_wakes_after_its_witness_has_been_killed_too() {
    let scene = Scene::new();
    let role = scene.role(|rank| {
        let mut group = Group::join(&scene.name("g"), rank.parse().unwrap(), 3, LONG).unwrap();
        say("joined");
        match rank {
            "0" => fails!(group.recv(1, &mut [0u8], LONG), PeerDied, "rank 2 died"),
            "1" => fails!(group.recv(2, &mut [0u8], LONG), PeerDied, "rank 2 died"),
            _ => pause(),
        }
        say("failed");
        pause();
    });
    let [mut sleeper, mut witness, mut victim] = [0, 1, 2].map(|rank| role.start(rank));
    _ = (sleeper.hear(), witness.hear(), victim.hear());
    sleeper.stop();
    victim.kill();
    witness.hear();
    witness.kill();
    sleeper.signal(Signal::SIGCONT);
    sleeper.finish();
}
