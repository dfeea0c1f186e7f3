//! Tagged messages between the ranks of a group.

use std::time::{Duration, Instant};

use warpring::{Error, Group};

use crate::common::*;
use crate::fails;

/// More than a ring holds, and no whole number of pieces.
const LARGE: usize = 3_000_001;

/// The ranks are threads, each with its own group.
fn on_ranks(size: usize, play: impl Fn(usize, Group) + Sync) {
    let (scene, play) = (Scene::new(), &play);
    let name = &scene.name("g");
    std::thread::scope(|scope| {
        (0..size).for_each(|rank| _ = scope.spawn(move || play(rank, Group::join(name, rank, size, LONG).unwrap())));
    });
}

#[track_caller]
fn expect(group: &mut Group, from: Option<usize>, tag: u64, len: usize, seed: u64) -> usize {
    let mut bytes = vec![0u8; len];
    let source = group.recv_tagged(from, tag, &mut bytes, LONG).unwrap();
    assert!(bytes == filled(len, seed), "other bytes came with tag {tag}");
    source
}

#[test]
fn tags_match_in_any_order_and_each_keeps_its_own() {
    let mut random = fastrand::Rng::with_seed(1);
    let lengths = [0, 1, 4096, 64 << 10, (64 << 10) + 1, LARGE];
    let messages: Vec<_> = (0..120).map(|_| (random.u64(..5), random.choice(lengths).unwrap())).collect();
    let mut asked: Vec<_> = messages.iter().map(|&(tag, _)| tag).collect();
    random.shuffle(&mut asked);
    on_ranks(2, |rank, mut group| {
        let mut left: Vec<_> = (0..).zip(messages.iter().copied()).collect();
        if rank == 0 {
            return left
                .iter()
                .for_each(|&(seed, (tag, len))| group.send_tagged(1, tag, &filled(len, seed), LONG).unwrap());
        }
        for &wanted in &asked {
            let (seed, (tag, len)) = left.remove(left.iter().position(|(_, (tag, _))| *tag == wanted).unwrap());
            assert_eq!(expect(&mut group, (seed % 2 == 0).then_some(0), tag, len, seed), 0);
        }
    });
}

#[test]
fn a_receive_from_any_rank_says_who_sent_and_ends_when_all_have_left() {
    on_ranks(4, |rank, mut group| {
        [1, 2].into_iter().for_each(|tag| group.send_tagged(0, tag, &[rank as u64, tag], LONG).unwrap());
        if rank > 0 {
            return;
        }
        for tag in [2, 1] {
            let mut receive = || {
                let mut values = [0; 2];
                (group.recv_tagged(None, tag, &mut values, LONG).unwrap(), values)
            };
            let mut found = [(); 4].map(|()| receive());
            found.sort();
            assert_eq!(found, [0, 1, 2, 3].map(|source| (source, [source as u64, tag])));
        }
        fails!(group.recv_tagged(None, 1, &mut [0u8], LONG), Closed, "every other rank");
    });
}

#[test]
fn a_wrong_receive_leaves_its_message_in_the_ring_or_aside() {
    on_ranks(2, |rank, mut group| {
        if rank == 0 {
            group.send_tagged(1, 7, &[1.0f32; 4], LONG).unwrap();
            group.send_tagged(1, 7, &filled(LARGE, 0), LONG).unwrap();
            return group.send_tagged(1, 8, &[3u32], LONG).unwrap();
        }
        let (mut floats, mut large, mut short) = ([0f32; 4], vec![0u8; LARGE], [9u8; 8]);
        fails!(group.recv_tagged(Some(0), 7, &mut [0i32; 4], LONG), Mismatch, "4 x i32", "4 x f32");
        group.recv_tagged(Some(0), 7, &mut floats, LONG).unwrap();
        fails!(group.recv_tagged(Some(0), 7, &mut short[..4], LONG), Mismatch, LARGE);
        assert_eq!((floats, short), ([1.0; 4], [9; 8]));
        fails!(group.recv_tagged(Some(2), 7, &mut short, LONG), Invalid, "no rank 2");
        // This sets the large one aside.
        group.recv_tagged(Some(0), 8, &mut short[..4], LONG).unwrap();
        fails!(group.recv_tagged(None, 7, &mut short, LONG), Mismatch, LARGE);
        group.recv_tagged(Some(0), 7, &mut large, LONG).unwrap();
        assert!(short == [3, 0, 0, 0, 9, 9, 9, 9] && is_filled(&large, 0));
    });
}

#[test]
fn a_call_that_times_out_before_its_message_moves_may_be_repeated() {
    on_ranks(2, |rank, mut group| {
        if rank == 0 {
            (0..16).for_each(|seed| group.send_tagged(1, 0, &filled(64 << 10, seed), Duration::ZERO).unwrap());
            fails!(group.send_tagged(1, 0, &filled(9, 99), SHORT), TimedOut, "rank 1 with tag 0");
            fails!(group.recv_tagged(None, 5, &mut [0u8], SHORT), TimedOut, "any rank with tag 5");
        }
        group.barrier(LONG).unwrap();
        if rank == 0 {
            group.send_tagged(1, 0, &filled(9, 16), LONG).unwrap();
            assert_eq!(expect(&mut group, None, 5, 1, 0), 1);
        } else {
            (0..17).for_each(|seed| _ = expect(&mut group, Some(0), 0, if seed < 16 { 64 << 10 } else { 9 }, seed));
            group.send_tagged(0, 5, &filled(1, 0), LONG).unwrap();
        }
    });
}

#[test]
fn polling_with_no_timeout_gets_every_message() {
    on_ranks(2, |rank, mut group| {
        for (seed, len) in (0..60).zip([8, 200_000, LARGE].into_iter().cycle()) {
            let mut bytes = if rank == 0 { filled(len, seed) } else { vec![0; len] };
            loop {
                let polled = match rank {
                    0 => group.send_tagged(1, 0, &bytes, Duration::ZERO),
                    _ => group.recv_tagged((seed % 2 == 0).then_some(0), 0, &mut bytes, Duration::ZERO).map(drop),
                };
                if !matches!(polled, Err(Error::TimedOut { .. })) {
                    break polled.unwrap();
                }
            }
            assert!(bytes == filled(len, seed));
        }
    });
}

#[test]
fn a_timeout_inside_a_message_ends_the_group() {
    on_ranks(2, |rank, mut group| {
        if rank == 0 {
            fails!(group.send_tagged(1, 3, &filled(LARGE, 0), SHORT), TimedOut, "rank 1 with tag 3");
        }
        fails!(group.barrier(LONG), PeerDied, "rank 0 failed or gave up");
    });
}

#[test]
fn a_rank_that_left_without_a_word_is_closed_in_both_directions() {
    on_ranks(2, |rank, mut group| {
        if rank == 0 {
            fails!(group.recv_tagged(Some(1), 0, &mut [0u8], LONG), Closed, "rank 1");
            fails!(group.send_tagged(1, 0, &[0u8], LONG), Closed, "rank 1");
        }
    });
}

#[test]
fn a_send_outlives_its_process_and_then_the_death_is_named_to_all() {
    let scene = Scene::new();
    let role = scene.role(|rank| {
        let mut group = Group::join(&scene.name("g"), rank.parse().unwrap(), 3, LONG).unwrap();
        if rank == "1" {
            say("joined");
            return fails!(group.recv_tagged(Some(0), 0, &mut [0u8], LONG), PeerDied, "rank 2 died");
        }
        group.send_tagged(0, 4, &filled(1 << 20, 4), LONG).unwrap();
        say("sent");
        pause();
    });
    let (mut bystander, mut victim) = (role.start(1), role.start(2));
    let mut group = Group::join(&scene.name("g"), 0, 3, LONG).unwrap();
    _ = (bystander.hear(), victim.hear());
    victim.kill();
    let killed = Instant::now();
    bystander.finish();
    assert!(killed.elapsed() < LONG / 2);
    expect(&mut group, Some(2), 4, 1 << 20, 4);
    for from in [Some(1), Some(2), None] {
        fails!(group.recv_tagged(from, 4, &mut [0u8], LONG), PeerDied, "rank 2 died");
    }
}

#[test]
fn only_a_direction_in_use_has_a_ring_and_nothing_outlives_the_group() {
    let scene = Scene::new();
    let role = scene.role(|rank| {
        let mut group = Group::join(&scene.name("g"), rank.parse().unwrap(), 3, LONG).unwrap();
        let (descriptors, mappings) = ring_resources();
        match rank {
            "0" => group.send_tagged(1, 0, &filled(LARGE, 0), LONG).unwrap(),
            "1" => _ = expect(&mut group, None, 0, LARGE, 0),
            _ => {}
        }
        group.barrier(LONG).unwrap();
        let (descriptors_now, mappings_now) = ring_resources();
        assert!(descriptors_now <= descriptors);
        assert_eq!(mappings_now, mappings + usize::from(rank != "2"));
        drop(group);
        eventually("the rings are unmapped", || ring_resources().1 == 0);
    });
    [0, 1, 2].map(|rank| role.start(rank)).into_iter().for_each(Peer::finish);
}
