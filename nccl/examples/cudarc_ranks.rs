//! A program that knows only NCCL, as candle uses it: cudarc, the per-thread stream, and an abort on drop.
//!
//!     warpring run -- cudarc_ranks
//!
//! Its two processes share a GPU if there is only one. NCCL then needs MPS and `NCCL_MULTI_RANK_GPU_ENABLE=1`.

use std::error::Error;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use cudarc::driver::CudaContext;
use cudarc::nccl::result::NcclError;
use cudarc::nccl::{Comm, Id, ReduceOp};

type Outcome = Result<(), Box<dyn Error>>;

fn describe(error: NcclError) -> String {
    format!("{error:?}")
}

fn play(rank: usize, id: Id) -> Outcome {
    let stream = CudaContext::new(rank % CudaContext::device_count()? as usize)?.per_thread_stream();
    let comm = Comm::from_rank(stream.clone(), rank, 2, id).map_err(describe)?;
    for count in [1, 1000, 1 << 16, 1 << 23] {
        let own = stream.clone_htod(&vec![rank as f32 + 1.0; count])?;
        let (mut sum, mut both) = (stream.alloc_zeros(count)?, stream.alloc_zeros(2 * count)?);
        comm.all_reduce(&own, &mut sum, &ReduceOp::Sum).map_err(describe)?;
        comm.all_gather(&own, &mut both).map_err(describe)?;
        assert!(stream.clone_dtoh(&sum)? == vec![3.0; count]);
        assert!(stream.clone_dtoh(&both)? == [vec![1.0; count], vec![2.0; count]].concat());
    }
    println!("rank {rank}: ok");
    Ok(())
}

fn main() -> Outcome {
    if std::env::args().len() > 1 {
        let mut id = [0; 128];
        std::io::stdin().read_exact(&mut id)?;
        return play(1, Id::uninit(id.map(|byte| byte as _)));
    }
    let id = Id::new().map_err(describe)?;
    let mut second = Command::new(std::env::current_exe()?).arg("second").stdin(Stdio::piped()).spawn()?;
    second.stdin.take().ok_or("no pipe")?.write_all(&id.internal().map(|byte| byte as u8))?;
    play(0, id)?;
    if second.wait()?.success() { Ok(()) } else { Err("the second rank failed".into()) }
}
