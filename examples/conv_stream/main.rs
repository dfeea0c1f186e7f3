//! One process streams fp16 images, and another convolves them where they lie in the ring:
//! `cargo run --release --example conv_stream`. docs/examples/conv_stream.md is the manual.

#[path = "../common/mod.rs"]
mod common;
mod cpu;
mod ends;
mod errand;
mod explicit;
mod feed;
mod filter;
mod frames;
mod gpu;
mod implicit;
mod path;
mod producer;
mod reference;
mod report;
mod shape;
mod tiling;

use std::process::ExitCode;

use clap::Parser;
use clap::builder::RangedU64ValueParser;

use common::Outcome;
use shape::{Batch, Shape};

const GPU_SHAPES: [Shape; 4] = [Shape::new(64, 320), Shape::new(32, 640), Shape::new(128, 160), Shape::new(64, 64)];
const CPU_SHAPES: [Shape; 1] = [Shape::new(32, 32)];

/// Streams fp16 images to a process that runs a 3x3 convolution on them in the ring.
#[derive(Parser)]
struct Options {
    /// An image's side and channels, such as 64x320. May be repeated
    #[arg(long, value_name = "SIDExCHANNELS")]
    shape: Vec<Shape>,
    /// Frames in a message
    #[arg(long, default_value_t = 1, value_parser = RangedU64ValueParser::<usize>::new().range(1..=4096))]
    batch: usize,
    /// Timed messages in each pass
    #[arg(long, default_value_t = 200, value_parser = RangedU64ValueParser::<usize>::new().range(1..=100_000))]
    messages: usize,
    /// Use host memory even if there is a GPU
    #[arg(long)]
    cpu: bool,
    /// Use the kernel for other GPUs even on Hopper
    #[arg(long)]
    portable: bool,
    /// Have the producer publish each pass's last slot without writing it, so that the check fails
    #[arg(long)]
    stale: bool,
    /// Play the producer on this channel
    #[arg(long, hide = true)]
    produce: Option<String>,
}

impl Options {
    fn batches(&self, default_shapes: &[Shape]) -> Outcome<Vec<Batch>> {
        let shapes = if self.shape.is_empty() { default_shapes } else { &self.shape };
        shapes.iter().map(|&shape| Batch::new(shape, self.batch)).collect()
    }
}

fn main() -> ExitCode {
    common::exit_code("conv_stream", run(&Options::parse()))
}

fn run(options: &Options) -> Outcome {
    let device = if options.cpu { Err("--cpu was given".into()) } else { gpu::find() };
    match (&options.produce, device) {
        (Some(name), Err(_)) if options.cpu => producer::serve_from_cpu(name),
        (Some(name), device) => producer::serve_from_gpu(name, &device?),
        (None, Ok(device)) => {
            println!("On the GPU: {}", device.describe());
            gpu::compare(&device, &options.batches(&GPU_SHAPES)?, options)
        }
        (None, Err(reason)) => {
            println!("On the CPU, with a ring in host memory: {reason}");
            cpu::compare(&options.batches(&CPU_SHAPES)?, options)
        }
    }
}
