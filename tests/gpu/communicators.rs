//! Splits, handles, threads, and the rings that a group on a GPU makes on first use.

use std::thread;

use cudarc::driver::sys;
use warpring::{DType, Group, Op, RawBuffer, RawStream, StreamGroup};

use super::collectives::*;
use super::common::communicators::*;
use super::*;

#[test]
#[ignore = "needs a GPU"]
fn a_split_makes_groups_that_work_and_fail_apart() {
    on_every_rank(&[5], true, splits);
}

#[test]
#[ignore = "needs a GPU"]
fn a_handle_checks_and_aborts_from_another_thread() {
    on_every_rank(&[2], true, another_thread_ends_a_wait);
}

#[test]
#[ignore = "needs a GPU"]
fn a_first_message_arrives_whoever_comes_or_leaves_first() {
    on_every_rank(&[2], true, a_pair_s_rings_come_with_its_first_message);
}

#[test]
#[ignore = "needs a GPU"]
fn a_handle_s_error_lets_a_held_stream_go() {
    on_every_rank(&[2], true, |join| {
        let mut member = join();
        let (len, handle) = (100 + member.place().0, member.handle());
        let (group, tools) = member.gpu.as_mut().unwrap();
        let mut values = tools.stream.alloc_zeros::<f32>(len).unwrap();
        group.all_reduce(&tools.stream, &mut values, Op::Sum).unwrap();
        let watcher = thread::spawn(move || eventually("the failure", || handle.check().is_err()));
        tools.stream.synchronize().unwrap();
        watcher.join().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_pair_s_first_message_may_be_captured() {
    on_every_rank(&[2], true, |join| {
        let mut member = join();
        let rank = member.place().0;
        let (group, tools) = member.gpu.as_mut().unwrap();
        let mut values = tools.alloc(4096).unwrap();
        // SAFETY: both outlive the graph, which runs on that stream.
        let (stream, mut raw) = unsafe { (tools.raw_stream(), RawBuffer::new(tools.address(&values), 4096)) };
        // The strictest mode, and PyTorch's.
        tools.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        if rank == 0 { group.send(&stream, 1, &raw) } else { group.recv(&stream, 0, &mut raw) }.unwrap();
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = tools.stream.end_capture(flags).unwrap().unwrap();
        for lap in 0..3 {
            tools.stream.memcpy_htod(&filled(4096, lap + 9 * rank as u64), &mut values).unwrap();
            graph.launch().unwrap();
            assert!(is_filled(&download(tools, &values), lap));
        }
        member.host.barrier(LONG).unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn calls_keep_their_order_on_per_thread_streams_and_on_streams_that_are_destroyed() {
    on_every_rank(&[2], true, |join| {
        let Rank { mut host, gpu, .. } = join();
        let ((mut group, tools), rank) = (gpu.unwrap(), host.rank());
        let values = tools.stream.clone_htod(&[1u32; 4096]).unwrap();
        // SAFETY: it outlives the group.
        let mut raw = unsafe { RawBuffer::new(tools.address(&values), 4 * 4096) }.with_dtype(DType::U32);
        let context = tools.stream.context();
        let on_new_stream = |call: &mut dyn FnMut(&RawStream) -> warpring::Result<()>| {
            let stream = context.new_stream().unwrap();
            // SAFETY: it lives through the call.
            call(&unsafe { RawStream::short_lived(stream.cu_stream().cast()) }).unwrap();
        };
        context.synchronize().unwrap();
        // Rank 0 queues them all before any can run.
        (rank == 1).then(|| host.barrier(LONG).unwrap());
        for _ in 0..3 {
            on_new_stream(&mut |stream| group.all_reduce(stream, &mut raw, Op::Sum));
            let on_own_stream = || group.all_reduce(&context.per_thread_stream(), &mut raw, Op::Sum).unwrap();
            thread::scope(|scope| _ = scope.spawn(on_own_stream));
        }
        (rank == 0).then(|| host.barrier(LONG).unwrap());
        group.synchronize().unwrap();
        assert_eq!(tools.stream.clone_dtoh(&values).unwrap(), [1 << 6; 4096]);

        // SAFETY: the toolbox outlives the graph.
        let captured = unsafe { RawStream::short_lived(tools.stream.cu_stream().cast()) };
        for _ in 0..2 {
            let twice = || Ok((0..2).try_for_each(|_| group.all_reduce(&captured, &mut raw, Op::Sum))?);
            tools.capture(twice).unwrap().launch().unwrap();
            tools.stream.synchronize().unwrap();
        }
        assert_eq!(tools.stream.clone_dtoh(&values).unwrap(), [1 << 10; 4096]);

        // A drop must end a wait whose stream has gone.
        if rank == 0 {
            on_new_stream(&mut |stream| group.send(stream, 1, &raw));
            group.synchronize().unwrap();
            on_new_stream(&mut |stream| group.barrier(stream));
            drop(group);
            context.synchronize().unwrap();
        } else {
            on_new_stream(&mut |stream| group.recv(stream, 0, &mut raw));
            group.synchronize().unwrap();
        }
        host.barrier(LONG).unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_factor_in_gpu_memory_gives_the_same_bits_as_a_number() {
    fn check<Factor: Value>(member: &mut Rank) {
        let (rank, size) = member.place();
        let factor_of = |rank: usize| 0.5 + rank as f32;
        let tools = &member.gpu.as_ref().unwrap().1;
        let held = tools.stream.clone_htod(bytemuck::bytes_of(&Factor::of(factor_of(rank).into()))).unwrap();
        // SAFETY: it is kept until the calls have run.
        let untyped = unsafe { RawBuffer::new(tools.address(&held), size_of::<Factor>()) };
        fails!(member.call(Call::AllReduce(Op::PreMulSumBy(untyped)), vec![0f32], &[]), Invalid, "one aligned");
        let op = Op::PreMulSumBy(untyped.with_dtype(Factor::TYPE));
        for len in [33, 700_001] {
            let scaled = |rank| floats(rank, len).into_iter().map(|value| value * factor_of(rank)).collect();
            let (own, sum) = (floats(rank, len), sum_in_rank_order(size, scaled));
            member.expect(Call::AllReduce(op), own.clone(), &[], &sum);
            member.expect(Call::Reduce(1, op), own.clone(), &[], if rank == 1 { &sum } else { &own });
        }
    }
    on_every_rank(&[3], true, |join| {
        let mut member = join();
        [check::<f64>, check::<f32>, check::<half::f16>, check::<half::bf16>]
            .iter()
            .for_each(|check| check(&mut member));
    });
}

/// The ranks of one group, all in this process.
fn join_all(scene: &Scene, size: usize) -> Vec<StreamGroup> {
    let (name, gpu) = (scene.name("g"), tools().gpu);
    let join = |rank| Group::join(&name, rank, size, LONG).unwrap().for_streams(&gpu, LONG).unwrap();
    thread::scope(|scope| {
        let joining = Vec::from_iter((0..size).map(|rank| scope.spawn(move || join(rank))));
        joining.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
#[ignore = "needs a GPU"]
fn one_thread_drives_several_ranks_and_so_does_a_thread_each() {
    let scene = Scene::new();
    scene.alone(|| {
        let (tools, mut groups) = (tools(), join_all(&scene, 3));
        let streams = Vec::from_iter(groups.iter().map(|_| tools.stream.context().new_stream().unwrap()));
        for len in [1001, 3 << 20] {
            let mut values = Vec::from_iter((0..3).map(|rank| streams[rank].clone_htod(&floats(rank, len)).unwrap()));
            tools.stream.context().synchronize().unwrap();
            let ranks = groups.iter_mut().zip(&streams).zip(&mut values);
            let sum = |((group, stream), values): ((&mut StreamGroup, _), _)| {
                group.all_reduce(stream, values, Op::Max).unwrap()
            };
            if len == 1001 {
                thread::scope(|scope| ranks.for_each(|rank| _ = scope.spawn(move || sum(rank))));
            } else {
                ranks.for_each(sum);
            }
            groups.iter_mut().for_each(|group| group.synchronize().unwrap());
            let all = [0, 1, 2].map(|rank| floats(rank, len));
            let expected = Vec::from_iter((0..len).map(|at| all[0][at].max(all[1][at]).max(all[2][at])));
            assert!(values.iter().all(|values| tools.stream.clone_dtoh(values).unwrap() == expected));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_batch_of_sends_and_receives_cannot_deadlock() {
    on_every_rank(&[2, 3], true, batches_move_together);
}

#[test]
#[ignore = "needs a GPU"]
fn a_batch_that_is_longer_than_its_rings_is_replayed() {
    const BYTES: usize = 20 << 20;
    on_every_rank(&[3], true, |join| {
        let mut member = join();
        let (rank, size) = member.place();
        let (group, tools) = member.gpu.as_mut().unwrap();
        let (mut own, others) = (tools.alloc(BYTES).unwrap(), [(); 3].map(|()| tools.alloc(BYTES).unwrap()));
        // SAFETY: all of them outlive the graph, which runs on that stream.
        let (stream, raw) = unsafe { (tools.raw_stream(), |memory| RawBuffer::new(tools.address(memory), BYTES)) };
        let (from, [mut a, mut b, mut c]) = (raw(&own), others.each_ref().map(raw));
        let mut all_gather = || {
            group.send_recv(
                &stream,
                &[(0, &from), (1, &from), (2, &from)],
                &mut [(0, &mut a), (1, &mut b), (2, &mut c)],
            )
        };
        all_gather().unwrap();
        tools.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        all_gather().unwrap();
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = tools.stream.end_capture(flags).unwrap().unwrap();
        for lap in 0..2 {
            tools.stream.memcpy_htod(&filled(BYTES, (lap * size + rank) as u64), &mut own).unwrap();
            graph.launch().unwrap();
            assert!((0..size).all(|peer| is_filled(&download(tools, &others[peer]), (lap * size + peer) as u64)));
        }
        group.check().unwrap();
        member.host.barrier(LONG).unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_receive_whose_sender_never_gets_there_fails_and_is_told_first() {
    on_every_rank(&[2], true, |join| {
        let (mut member, mut stuck) = (join(), join());
        let rank = member.place().0;
        member.expect(Call::SendRecv(1 - rank, 1 - rank), vec![0u8; 2], &[1, 2], &[1, 2]);
        let (group, tools) = member.gpu.as_mut().unwrap();
        let mut values = tools.alloc(4096).unwrap();
        if rank == 0 {
            // Rank 1 never makes this call, so the send behind it is announced and does not run.
            stuck.gpu.as_mut().unwrap().0.barrier(&tools.stream).unwrap();
            group.send_recv(&tools.stream, &[(1, &values)], &mut []).unwrap();
        } else {
            group.set_timeout(std::time::Duration::from_millis(500));
            let received = group.send_recv(&tools.stream, &[], &mut [(0, &mut values)]);
            fails!(received.and_then(|()| group.synchronize()), TimedOut, "rank 0");
            tools.stream.synchronize().unwrap();
        }
        member.host.barrier(LONG).unwrap();
        stuck.handle().abort();
    });
}
