//! Groups on a GPU that outlive a rank. The rounds of kills are in `kills`, which MPS must not run.

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use warpring::{DType, Op, RawBuffer};

use super::collectives::on_every_rank;
use super::*;

#[test]
#[ignore = "needs a GPU"]
fn a_stalled_rank_is_waited_for_until_it_is_named_and_then_disturbs_nobody() {
    survival::drop_a_stalled_rank(true);
}

#[test]
#[ignore = "needs a GPU"]
fn every_kind_of_call_counts_once_and_so_does_a_replay_and_a_held_stream_is_let_go() {
    on_every_rank(&[3], true, |join| {
        let mut member = join();
        let ((rank, _), (group, tools)) = (member.place(), member.gpu.as_mut().unwrap());
        let memory = tools.alloc(48 << 20).unwrap();
        let address = tools.address(&memory);
        // SAFETY: the memory and the toolbox outlive the group's work.
        let (stream, buffer) =
            unsafe { (tools.raw_stream(), |bytes| RawBuffer::new(address, bytes).with_dtype(DType::F32)) };
        let sizes = [16, 600 << 10, 48 << 20];
        let mut reduce_each =
            || sizes.iter().for_each(|&bytes| group.all_reduce(&stream, &mut buffer(bytes), Op::Sum).unwrap());
        reduce_each();
        tools.stream.synchronize().unwrap();
        tools.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
        reduce_each();
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = tools.stream.end_capture(flags).unwrap().unwrap();
        (0..2).for_each(|_| graph.launch().unwrap());
        tools.stream.synchronize().unwrap();
        member.host.barrier(LONG).unwrap();
        if rank == 0 {
            return;
        }
        // It fails, and holds the stream.
        _ = group.barrier(&stream);
        let mut shrunk = group.shrink(LONG).unwrap();
        assert_eq!((shrunk.old_ranks(), shrunk.last_completed()), (&[1, 2][..], 9));
        shrunk.all_reduce(&stream, &mut buffer(16), Op::Sum).and_then(|()| shrunk.synchronize()).unwrap();
    });
}
