//! A prefill process streams quantised KV-cache rows, and a decode process scores them in the slot:
//! `cargo run --release --example kv_stream`. `docs/examples/kv_stream.md` is the manual.

#[path = "../common/mod.rs"]
mod common;

mod cache;
mod check;
mod cpu;
mod decode;
mod fixture;
mod format;
mod generate;
mod generated;
mod gpu;
mod job;
mod prefill;
mod reference;
mod softmax;
mod tables;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use warpring::RingSpec;

use common::{Device, Outcome};
use fixture::Fixture;

/// Streams quantised KV-cache rows to a second process, which scores them as they arrive.
#[derive(Parser)]
#[command(name = "kv_stream")]
struct Arguments {
    /// Check this JSON fixture instead of generated rows
    #[arg(long, value_name = "FILE")]
    fixture: Option<PathBuf>,
    /// The turbo3_tcq codebook; generated rows do without one
    #[arg(long, value_name = "FILE")]
    codebook: Option<PathBuf>,
    /// Use host memory even if there is a GPU
    #[arg(long)]
    host: bool,
    /// Tokens in each timed cache [default: 65536 on a GPU, 4096 on the host]
    #[arg(long, conflicts_with = "fixture", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    tokens: Option<u32>,
    /// Be the decode process of this ring
    #[arg(long, hide = true)]
    decode: Option<String>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    match &arguments.decode {
        Some(ring) => common::exit_code("kv_stream (decode)", decode::serve(ring)),
        None => common::exit_code("kv_stream", run(&arguments)),
    }
}

fn run(arguments: &Arguments) -> Outcome {
    let codebook = arguments.codebook.as_deref().map(fixture::read_codebook).transpose()?;
    let fixture = arguments.fixture.as_deref().map(|path| fixture::read(path, codebook.as_deref())).transpose()?;
    let device = if arguments.host { Err("--host was given".into()) } else { Device::find() };
    match &device {
        Ok(device) => println!("on the GPU: {}", device.describe()),
        Err(reason) => println!("on host memory: {reason}"),
    }
    match fixture {
        Some(fixture) => check_fixture(device.as_ref().ok(), &fixture),
        None => generated::run(device.as_ref().ok(), arguments.tokens.map(|tokens| tokens as usize), codebook),
    }
}

fn check_fixture(device: Option<&Device>, Fixture { cache, expected }: &Fixture) -> Outcome {
    let slot_bytes = cache.job.chunks().map(|chunk| chunk.bytes).max().unwrap_or_default();
    prefill::with_decoder(device, RingSpec::new().slots(2).slot_bytes(slot_bytes), |prefill| {
        let answer = prefill.stream(&prefill.load(cache)?)?;
        let error = check::compare(&cache.job, &answer.output, expected, check::FIXTURE_TOLERANCE)?;
        println!("{}: all {} match, the largest error is {error:.1e}", cache.job, expected.len());
        Ok(())
    })
}
