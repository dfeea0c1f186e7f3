//! Two processes' own kernels bounce a counter through GPU memory, with no CPU in the loop:
//! `cargo run --release --example kernel_pingpong`. It compiles them at run time, so it needs NVRTC.

use std::error::Error;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::{self, CompileOptions};
use warpring::{Channel, Gpu, RingSpec};

const TIMEOUT: Duration = Duration::from_secs(30);
const ONE_THREAD: LaunchConfig = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("kernel_pingpong: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run() -> Result<(), Box<dyn Error>> {
    let gpu = Gpu::new(0)?;
    // SAFETY: loading the library runs only its own initialisers.
    if !unsafe { nvrtc::sys::is_culib_present() } {
        return Err("libnvrtc.so was not found; it comes with the CUDA toolkit".into());
    }
    let source = include_str!("kernel_pingpong.cu").replace("#include \"warpring.cuh\"", warpring::CUDA_HEADER);
    let ptx = nvrtc::compile_ptx_with_opts(source, CompileOptions { arch: Some("compute_75"), ..Default::default() })?;
    let context = CudaContext::new(gpu.ordinal())?;
    let (module, stream) = (context.load_module(ptx)?, context.new_stream()?);
    let spec = RingSpec::new().slots(64).slot_bytes(16).gpu(gpu.ordinal());

    if let Some(name) = std::env::args().nth(1) {
        let (tx, rx) = Channel::open(&name, spec, TIMEOUT)?.split();
        let (tx, rx, echo) = (tx.for_kernels(&gpu)?, rx.for_kernels(&gpu)?, module.load_function("echo")?);
        // SAFETY: those are the kernel's parameters.
        unsafe { stream.launch_builder(&echo).arg(&tx.config()).arg(&rx.config()).launch(ONE_THREAD) }?;
        stream.synchronize()?;
        return match rx.check() {
            Err(warpring::Error::Closed { .. }) => Ok(()),
            other => Ok(other?),
        };
    }

    let name = format!("kernel-pingpong-{}", std::process::id());
    let mut peer = Command::new(std::env::current_exe()?).arg(&name).spawn()?;
    let (tx, rx) = Channel::create(&name, spec, TIMEOUT)?.split();
    let (tx, rx, ping) = (tx.for_kernels(&gpu)?, rx.for_kernels(&gpu)?, module.load_function("ping")?);
    let mut counter = stream.alloc_zeros::<u64>(1)?;
    let mut time = |rounds: u64| -> Result<Duration, Box<dyn Error>> {
        let (started, out, back) = (Instant::now(), tx.config(), rx.config());
        // SAFETY: those are the kernel's parameters.
        unsafe { stream.launch_builder(&ping).arg(&out).arg(&back).arg(&rounds).arg(&mut counter).launch(ONE_THREAD) }?;
        stream.synchronize()?;
        tx.check().and(rx.check())?;
        Ok(started.elapsed())
    };
    // Without MPS the two kernels take turns on the GPU, milliseconds at a time.
    let (rounds, how) = if gpu.is_under_mps() { (1_000_000, "under MPS") } else { (200, "time-sliced; try MPS") };
    time(1)?;
    println!("{:.2} µs a round trip ({how})", time(rounds)?.as_secs_f64() * 1e6 / rounds as f64);
    assert_eq!(stream.clone_dtoh(&counter)?, [rounds + 1]);
    tx.close(TIMEOUT)?;
    assert!(peer.wait()?.success());
    Ok(())
}
