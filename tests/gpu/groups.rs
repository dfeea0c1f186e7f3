//! Groups on GPUs. Ranks that share one park without MPS, and spin under it.

use std::time::{Duration, Instant};

use warpring::bindings::{Collective, Communicator, GroupOptions, Kind, Member, Span, Task};
use warpring::internals::force_ways;
use warpring::{DType, Op, RawBuffer};

use super::collectives::*;
use super::*;

#[test]
#[ignore = "needs a GPU"]
fn every_collective_and_operation_gives_every_rank_the_same_right_bits() {
    on_every_rank(&[2, 3], true, |join| {
        warnings::keep();
        let mut group = join();
        let (gpu, tools) = group.gpu.as_ref().unwrap();
        let parks = !tools.gpu.is_under_mps() && gpu.size() > machine::gpu_count() || machine::has_quirk("watchdog");
        assert_eq!(gpu.wait_mode().0, if parks { Wait::Park } else { Wait::Spin });
        if machine::gpu_count() == 1 {
            warnings::expect(parks.then_some("take turns on one GPU"));
        }
        for (skew, len) in [(0, 0), (0, 1), (1, 1001), (0, 70_000), (3, 700_001), (0, 1 << 20)] {
            group.skew = skew;
            moves(&mut group, len);
        }
        // More than a parked window, and enough to be halved.
        let ((rank, size), len) = (group.place(), 9 << 20);
        group.expect(
            Call::AllReduce(Op::Sum),
            floats(rank, len),
            &[],
            &sum_in_rank_order(size, |rank| floats(rank, len)),
        );
        [5, 4096].into_iter().for_each(|len| operations(&mut group, len));
        // Too long for a low-latency round, even in bytes.
        (!parks && size == 2).then(|| operations(&mut group, (2 << 20) + 16));
        sends(&mut group);
        if size == 3 {
            edges_of_the_numbers(&mut group);
            bad_arguments(&mut group);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_smallest_and_the_largest_group_work() {
    on_every_rank(&[1, 8], true, |join| {
        let mut group = join();
        [1001, 150_000].into_iter().for_each(|len| moves(&mut group, len));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_run_a_call_on_different_numbers_of_blocks_get_the_same_bits() {
    on_every_rank(&[2, 3], true, |join| {
        let mut group = join();
        let (rank, gpu) = (group.place().0, &mut group.gpu.as_mut().unwrap().0);
        fails!(gpu.set_max_blocks(Some(0)), Invalid, "at least 1");
        gpu.set_max_blocks([Some(3), None, Some(1)][rank]).unwrap();
        let (is_limited, before) = (rank != 1 && gpu.wait_mode().0 == Wait::Spin, warpring::internals::launches());
        group.expect(Call::AllReduce(Op::Max), vec![1u8; 32 << 10], &[], &vec![1; 32 << 10]);
        let is_wide = machine::gpu_count() == 1;
        assert!(!(is_limited && is_wide) || warpring::internals::launches() - before > 2);
        [1001, 70_000, 1_200_000].into_iter().for_each(|len| moves(&mut group, len));
        rms_norm::matches_the_cpu::<f32>(&mut group, 1e-5);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpus_that_cannot_reach_each_other_go_through_host_memory_and_say_so() {
    on_every_rank(&[2], true, |join| {
        ask_for_the_host_path();
        let mut group = join();
        assert!(group.gpu.as_ref().unwrap().0.wait_mode().1.contains("host memory"));
        moves(&mut group, 300_001);
        sends(&mut group);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_call_that_the_copy_engines_move_is_replayed_and_fails_as_any_other() {
    on_every_rank(&[3], true, |join| {
        if machine::gpu_count() == 1 {
            ask_for_the_host_path();
        }
        let join = &mut || {
            let mut member = join();
            let group = &mut member.gpu.as_mut().unwrap().0;
            assert_eq!(force_ways(group, "copied-shared,copied"), group.wait_mode().0 == Wait::Spin);
            member
        };
        replays(&mut join(), &[3 << 20]);
        disagreements(join);
        a_late_rank(join);
        a_disagreement_leaves_nan(&mut join(), 3 << 20);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_path_that_is_unknown_is_refused_and_one_rank_s_wish_for_the_host_counts_for_all() {
    on_every_rank(&[2], false, |join| {
        let (mut host, tools) = (join().host, tools());
        if host.rank() == 1 {
            ask_for_the_host_path();
        }
        assert!(host.for_streams(&tools.gpu, LONG).unwrap().wait_mode().1.contains("WARPRING_PATH"));
        // SAFETY: no other thread reads the environment.
        unsafe { std::env::set_var("WARPRING_PATH", "nvlink") };
        fails!(host.for_streams(&tools.gpu, LONG), Invalid, "'auto', 'peer' or 'host', not 'nvlink'");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_replay_with_fresh_data_between_eager_calls_on_another_stream() {
    on_every_rank(&[2], true, |join| replays(&mut join(), &[1024, 1 << 20]));
}

fn replays(member: &mut Rank, lengths: &[usize]) {
    let (rank, size) = member.place();
    let (group, tools) = member.gpu.as_mut().unwrap();
    let other = tools.stream.context().new_stream().unwrap();
    for &len in lengths {
        let mut values = tools.stream.alloc_zeros::<f32>(len).unwrap();
        // SAFETY: both outlive the graph, which runs on that stream.
        let (stream, raw) = unsafe { (tools.raw_stream(), RawBuffer::new(tools.address(&values), 4 * len)) };
        fails!(group.all_reduce(&stream, &mut raw.clone(), Op::Sum), Invalid, "with_dtype");
        let graph = tools.capture(|| Ok(group.all_reduce(&stream, &mut raw.with_dtype(DType::F32), Op::Sum)?)).unwrap();
        // More rounds than the stamps count.
        for lap in 0..if len == 1024 { 140 } else { 3 } {
            tools.stream.memcpy_htod(&floats(rank + lap, len), &mut values).unwrap();
            match lap % 3 {
                2 => group.all_reduce(&other, &mut values, Op::Sum).unwrap(),
                _ => graph.launch().unwrap(),
            }
            let expected = sum_in_rank_order(size, |rank| floats(rank + lap, len));
            assert!(tools.stream.clone_dtoh(&values).unwrap() == expected, "lap {lap} of {len}");
        }
    }
    group.synchronize().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_disagrees_or_is_late_is_named_to_all() {
    on_every_rank(&[3], true, |join| {
        disagreements(join);
        a_late_rank(join);
        a_disagreement_leaves_nan(&mut join(), 100);
    });
}

fn a_disagreement_leaves_nan(member: &mut Rank, least: usize) {
    let len = least + member.place().0;
    let (group, tools) = member.gpu.as_mut().unwrap();
    let mut values = tools.stream.alloc_zeros::<f32>(len).unwrap();
    group.all_reduce(&tools.stream, &mut values, Op::Sum).unwrap();
    fails!(group.synchronize(), Disagreement);
    assert!(tools.stream.clone_dtoh(&values).unwrap().iter().all(|value| value.is_nan()));
}

#[test]
#[ignore = "needs a GPU"]
fn a_group_of_eight_on_a_gpu_costs_a_rank_seven_descriptors() {
    on_every_rank(&[8], true, |join| {
        // The first also starts the driver, the monitor and its timer.
        let mut first = join();
        moves(&mut first, 1001);
        let before = open_descriptors();
        let mut second = join();
        moves(&mut second, 1001);
        sends(&mut second);
        assert_eq!(open_descriptors() - before, 7);
        first.host.barrier(LONG).unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_stream_group_outlives_its_parent_and_one_is_made_while_another_waits() {
    on_every_rank(&[2], true, |join| {
        let Rank { mut host, gpu, .. } = join();
        let (mut waiting, tools) = gpu.unwrap();
        let mut values = tools.stream.clone_htod(&[1f32; 1024]).unwrap();
        tools.stream.synchronize().unwrap();
        if host.rank() == 0 {
            waiting.all_reduce(&tools.stream, &mut values, Op::Sum).unwrap();
        }
        // Rank 0's wait ends only after this, so a set-up that stalled behind it would time out.
        let mut later = host.for_streams(&tools.gpu, LONG / 3).unwrap();
        if host.rank() == 1 {
            waiting.all_reduce(&tools.stream, &mut values, Op::Sum).unwrap();
        }
        drop(host);
        later.all_reduce(&tools.stream, &mut values, Op::Sum).unwrap();
        [waiting, later].iter_mut().for_each(|group| group.synchronize().unwrap());
        assert_eq!(tools.stream.clone_dtoh(&values).unwrap(), [4.0; 1024]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn dropping_a_group_ends_its_pending_wait_and_the_peer_is_told_why() {
    on_every_rank(&[2], true, |join| {
        let Rank { mut host, gpu, .. } = join();
        let (mut group, tools) = gpu.unwrap();
        if host.rank() == 0 {
            let started = Instant::now();
            group.barrier(&tools.stream).unwrap();
            drop(group);
            tools.stream.synchronize().unwrap();
            assert!(started.elapsed() < LONG / 3);
            return host.barrier(LONG).unwrap();
        }
        host.barrier(LONG).unwrap();
        // The first finds rank 0's stamp.
        let outcome = (0..2).try_for_each(|_| group.barrier(&tools.stream)).and_then(|()| group.synchronize());
        fails!(outcome, PeerDied, "rank 0 left during a collective");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_paced_rank_stays_a_bounded_number_of_calls_ahead_of_a_late_one() {
    const MOST_AHEAD: usize = 128;
    let scene = Scene::new();
    let role = scene.role(|rank| {
        let (tools, member) = (tools(), Member::new(&scene.name("g"), rank.parse().unwrap(), 2).unwrap());
        let mut group = Communicator::join(member, GroupOptions::on(Some(tools.gpu)).unwrap(), LONG).unwrap();
        let values = tools.stream.clone_htod(&[1u32 << group.member().rank]).unwrap();
        let spans = &[Span { address: tools.address(&values), len: 4 }];
        let call =
            Collective { kind: Kind::AllReduce, dtype: DType::U32, op: Op::Or, root: 0, inputs: spans, outputs: spans };
        // SAFETY: the toolbox outlives the group.
        let stream = unsafe { tools.raw_stream() };
        say("joined");
        if rank == "1" {
            pause();
        }
        for number in 0..3 * MOST_AHEAD {
            // SAFETY: the values are kept until the group has been synchronised.
            unsafe { group.submit(&[Task::Collective(call)], &stream, LONG) }.unwrap();
            assert!(number < MOST_AHEAD || scene.folder().join("late rank starts").exists(), "call {number} ran ahead");
        }
        group.synchronize().unwrap();
        assert_eq!(tools.stream.clone_dtoh(&values).unwrap(), [3]);
    });
    let [mut early, mut late] = [0, 1].map(|rank| role.start(rank));
    _ = (early.hear(), late.hear());
    std::thread::sleep(10 * SHORT);
    std::fs::write(scene.folder().join("late rank starts"), "").unwrap();
    late.nudge();
    [early, late].into_iter().for_each(Peer::finish);
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_collective_holds_its_stream_until_a_call_returns_the_error() {
    on_every_rank(&[2], true, |join| {
        for waits in [false, true] {
            let mut member = join();
            let len = 100 + member.place().0;
            let (group, tools) = member.gpu.as_mut().unwrap();
            let mut values = tools.stream.alloc_zeros::<f32>(len).unwrap();
            group.all_reduce(&tools.stream, &mut values, Op::Sum).unwrap();
            let behind = tools.stream.record_event(None).unwrap();
            member.host.barrier(LONG).unwrap();
            std::thread::sleep(10 * SHORT);
            assert!(!behind.is_complete());
            if !waits {
                eventually("the failure", || group.check().is_err());
            }
            let told = if waits { group.synchronize() } else { group.check() };
            fails!(told, Disagreement);
            behind.synchronize().unwrap();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn calls_that_use_outboxes_mix_with_those_that_do_not() {
    on_every_rank(&[4], true, |join| {
        let mut group = join();
        let (rank, size) = group.place();
        for len in [5, 17 << 20, 70_001, 3] {
            let sum = sum_in_rank_order(size, |rank| floats(rank, len));
            group.expect(Call::AllReduce(Op::Sum), floats(rank, len), &[], &sum);
            moves(&mut group, len % 100_000);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn sends_and_receives_that_wait_leave_a_late_rank_room_to_run() {
    const BYTES: usize = 4 << 20;
    on_every_rank(&[4, 8], true, |join| {
        let mut member = join();
        let (rank, size) = member.place();
        let (group, tools) = member.gpu.as_mut().unwrap();
        let (mut sum, sent) = (tools.stream.clone_htod(&[1f32; 4096]).unwrap(), upload(tools, BYTES, rank as u64));
        let (mut received, stream) = (tools.alloc(BYTES).unwrap(), &tools.stream);
        for is_behind_a_collective in [true, false] {
            group.synchronize().unwrap();
            member.host.barrier(LONG).unwrap();
            std::thread::sleep(if rank == 0 { 3 * SHORT } else { Duration::ZERO });
            let source = if is_behind_a_collective { (rank + size - 1) % size } else { 0 };
            if is_behind_a_collective {
                group.all_reduce(stream, &mut sum, Op::Sum).unwrap();
                group.send(stream, (rank + 1) % size, &sent).unwrap();
            } else if rank == 0 {
                (1..size).for_each(|peer| group.send(stream, peer, &sent).unwrap());
            }
            if source != rank {
                group.recv(stream, source, &mut received).unwrap();
                assert!(is_filled(&download(tools, &received), source as u64));
            }
        }
        group.synchronize().unwrap();
        member.host.barrier(LONG).unwrap();
    });
}
