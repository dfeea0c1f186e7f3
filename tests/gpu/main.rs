//! Everything that needs a GPU. Run them one at a time: `cargo test --test gpu -- --ignored --test-threads 1`.
//! `scripts/gpu-bundle` packs them for a machine with no Rust.

mod assembly;
#[path = "../common/mod.rs"]
mod common;
mod communicators;
mod experts;
mod groups;
mod hidden_sync;
mod holds;
mod kernels;
mod kills;
mod many_gpus;
mod mixed_calls;
mod one_process;
mod pairings;
mod pools;
mod rms_norm;
mod shrinking;
mod soak;
mod values;
mod warnings;

use std::sync::Arc;

use common::*;
use cudarc::driver::{CudaFunction, CudaModule, CudaSlice, LaunchConfig, PushKernelArg};
use warpring::{Consumer, Producer, RingConfig, RingSpec, StreamConsumer, StreamOptions, StreamProducer, Wait};

fn tools() -> Toolbox {
    Toolbox::new(machine::own_gpu()).unwrap()
}

/// In a role, before it has joined a group.
fn ask_for_the_host_path() {
    // SAFETY: no other thread reads the environment yet.
    unsafe { std::env::set_var("WARPRING_PATH", "host") }
}

fn on_gpu() -> RingSpec {
    small().gpu(machine::own_gpu())
}

fn options(wait: Wait) -> StreamOptions {
    StreamOptions::new().wait(wait).timeout(LONG)
}

fn stream_ends(tools: &Toolbox, spec: RingSpec, wait: Wait) -> (StreamProducer, StreamConsumer) {
    let (tx, rx) = ends(&Scene::new().name("r"), spec);
    (streaming(tx, tools, wait), rx.for_streams_with(&tools.gpu, options(wait)).unwrap())
}

/// Its receives return before their messages have been sent.
fn posting_ahead(tools: &Toolbox, spec: RingSpec, wait: Wait) -> (StreamProducer, StreamConsumer) {
    let (tx, mut rx) = stream_ends(tools, spec, wait);
    rx.set_post_ahead(true);
    (tx, rx)
}

fn streaming(tx: Producer, tools: &Toolbox, wait: Wait) -> StreamProducer {
    tx.for_streams_with(&tools.gpu, options(wait)).unwrap()
}

fn receiving(rx: Consumer, tools: &Toolbox, wait: Wait) -> StreamConsumer {
    rx.for_streams_with(&tools.gpu, options(wait)).unwrap()
}

fn upload(tools: &Toolbox, bytes: usize, seed: u64) -> CudaSlice<u8> {
    tools.stream.clone_htod(&filled(bytes, seed)).unwrap()
}

fn download(tools: &Toolbox, buffer: &CudaSlice<u8>) -> Vec<u8> {
    tools.stream.clone_dtoh(buffer).unwrap()
}

/// tests/gpu/kernels.cu, compiled as a user would: at run time, against the header's text.
struct UserKernels(Arc<CudaModule>);

impl UserKernels {
    fn new(tools: &Toolbox) -> Self {
        Self::of(tools, &include_str!("kernels.cu").replace("#include \"warpring.cuh\"", warpring::CUDA_HEADER))
    }

    fn of(tools: &Toolbox, source: &str) -> Self {
        let ptx = cudarc::nvrtc::compile_ptx_with_opts(
            source,
            cudarc::nvrtc::CompileOptions { arch: Some("compute_75"), ..Default::default() },
        );
        Self(tools.stream.context().load_module(ptx.unwrap()).unwrap())
    }

    /// Loading stalls behind a pending wait, so get every kernel first.
    fn get(&self, name: &str) -> UserKernel {
        UserKernel(self.0.load_function(name).unwrap())
    }
}

struct UserKernel(CudaFunction);

impl UserKernel {
    /// Every one of them takes at most one ring, and then words.
    fn launch(
        &self,
        stream: &Arc<cudarc::driver::CudaStream>,
        grid: (u32, u32),
        ring: Option<RingConfig>,
        words: &[u64],
    ) {
        let mut launch = stream.launch_builder(&self.0);
        ring.iter().for_each(|ring| _ = launch.arg(ring));
        words.iter().for_each(|word| _ = launch.arg(word));
        // SAFETY: the tests pass each kernel its parameters, and keep its buffers until it is done.
        unsafe {
            launch.launch(LaunchConfig { grid_dim: (grid.0, 1, 1), block_dim: (grid.1, 1, 1), shared_mem_bytes: 0 })
        }
        .unwrap();
    }
}
