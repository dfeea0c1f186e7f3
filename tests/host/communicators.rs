//! Splits, handles, and the rings that a group on the CPU makes on first use.

use nix::sys::signal::Signal;
use warpring::bindings::{Collective, Communicator, GroupOptions, Kind, Member, Span, Task};
use warpring::{DType, Group, Op, RawStream};

use crate::common::collectives::*;
use crate::common::communicators::*;
use crate::common::*;
use crate::fails;

#[test]
fn a_split_makes_groups_that_work_and_fail_apart() {
    on_every_rank(&[5], false, splits);
}

#[test]
fn a_handle_checks_and_aborts_from_another_thread() {
    on_every_rank(&[2], false, another_thread_ends_a_wait);
}

#[test]
fn a_first_message_arrives_whoever_comes_or_leaves_first() {
    on_every_rank(&[2], false, a_pair_s_rings_come_with_its_first_message);
}

#[test]
fn ranks_may_be_threads_of_one_process() {
    let scene = Scene::new();
    std::thread::scope(|scope| {
        for rank in 0..3 {
            let name = scene.name("g");
            scope.spawn(move || {
                let mut group = Rank::join(&name, rank, 3, false);
                [1001, 300_000].into_iter().for_each(|len| moves(&mut group, len));
                sends(&mut group);
            });
        }
    });
}

#[test]
fn only_a_pair_that_has_messages_has_rings() {
    on_every_rank(&[3], false, |join| {
        let mut group = join();
        let (rank, before) = (group.place().0, ring_resources());
        // A quicker rank's offer would have been counted.
        group.host.barrier(LONG).unwrap();
        match rank {
            0 => group.expect(Call::Send(1), vec![], &[7u8], &[]),
            1 => group.expect(Call::Recv(0), vec![0], &[], &[7u8]),
            _ => {}
        }
        assert_eq!(ring_resources(), (before.0, before.1 + if rank < 2 { 2 } else { 0 }));
        group.host.barrier(LONG).unwrap();
    });
}

#[test]
fn a_first_message_needs_nothing_of_a_stopped_rank_and_a_dead_one_is_named() {
    let scene = Scene::new();
    let join = |rank| Group::join(&scene.name("g"), rank, 3, LONG).unwrap();
    let role = scene.role(|rank| {
        let (mut group, mut got) = (join(rank.parse().unwrap()), [0u8]);
        say("joined");
        group.barrier(LONG).unwrap();
        pause();
        group.recv(0, &mut got, LONG).unwrap();
        assert_eq!(got, [7]);
    });
    let ([mut stopped, mut killed], mut group) = ([1, 2].map(|rank| role.start(rank)), join(0));
    _ = (stopped.hear(), killed.hear(), group.barrier(LONG));
    stopped.stop();
    group.send(1, &[7u8], Default::default()).unwrap();
    stopped.signal(Signal::SIGCONT);
    stopped.nudge();
    stopped.finish();
    killed.kill();
    fails!(group.recv(2, &mut [0u8], LONG), PeerDied, "rank 2 died");
    fails!(group.send(2, &[0u8], LONG), PeerDied, "rank 2 died");
}

#[test]
fn a_batch_with_a_bad_argument_runs_none_of_its_tasks() {
    let scene = Scene::new();
    let role = scene.role(|rank| {
        let member = Member::new(&scene.name("g"), rank.parse().unwrap(), 2).unwrap();
        let (mut group, mut values) =
            (Communicator::join(member, GroupOptions::on(None).unwrap(), LONG).unwrap(), [1u32, 2]);
        let spans = [0, 4].map(|at| [Span { address: values.as_mut_ptr() as u64 + at, len: 4 }]);
        let mut submit = |root| {
            let sum = Collective {
                kind: Kind::AllReduce,
                dtype: DType::U32,
                op: Op::Sum,
                root: 0,
                inputs: &spans[0],
                outputs: &spans[0],
            };
            let tasks = [sum, Collective { root, inputs: &spans[1], outputs: &spans[1], ..sum }].map(Task::Collective);
            // SAFETY: the spans lie in `values`, and the CPU uses no stream.
            unsafe { group.submit(&tasks, &RawStream::new(std::ptr::null_mut()), LONG) }
        };
        fails!(submit(2), Invalid, "the root is 2");
        submit(0).unwrap();
        assert_eq!(values, [2, 4]);
    });
    [0, 1].map(|rank| role.start(rank)).into_iter().for_each(Peer::finish);
}

#[test]
fn a_batch_of_sends_and_receives_cannot_deadlock() {
    on_every_rank(&[2, 3], false, batches_move_together);
}
