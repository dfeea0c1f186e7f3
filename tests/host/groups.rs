//! Groups on the CPU.

use warpring::{Group, Op};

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
    a_killed_rank_is_named(false);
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
