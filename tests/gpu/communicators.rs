//! Splits, handles, threads, and the rings that a group on a GPU makes on first use.

use std::thread;

use cudarc::driver::sys;
use warpring::{Group, Op, RawBuffer, StreamGroup};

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
