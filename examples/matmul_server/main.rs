//! Inference offload: clients send activations, and a server multiplies them by weights that it caches.
//!
//! `cargo run --release --example matmul_server`. The manual is `docs/examples/matmul_server.md`.

#[path = "../common/mod.rs"]
mod common;

mod cache;
mod client;
mod cpu_ring;
mod cuda;
mod engine;
mod link;
mod measure;
mod parts;
mod process;
mod protocol;
mod reference;
mod server;
mod stream_ring;
mod tcp;
mod tour;

use std::process::ExitCode;

use clap::{Parser, Subcommand, value_parser};

use common::Outcome;
use cuda::Cuda;
use engine::{Cpu, Engine};
use link::{Address, Route};
use measure::Place;
use parts::Part;

/// Starts a matmul server and its clients, checks every product, and times the ring against TCP.
#[derive(Parser)]
struct Options {
    /// Multiply on the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
    /// Rows and columns of the timed weight [default: 7168 on a GPU, 512 on the CPU]
    #[arg(long, value_parser = value_parser!(u16).range(1..=16384))]
    width: Option<u16>,
    /// Turns that each route gets in the timing
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// Make the server spoil one value of each product, so that the check fails
    #[arg(long)]
    inject_fault: bool,
    #[command(subcommand)]
    client: Option<ClientRole>,
}

#[derive(Subcommand)]
enum ClientRole {
    #[command(hide = true)]
    Play {
        part: Part,
        route: Route,
        #[command(flatten)]
        address: Address,
    },
    #[command(hide = true)]
    Time {
        place: Place,
        width: usize,
        #[command(flatten)]
        address: Address,
    },
}

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = match &options.client {
        None => choose_engine(&options),
        Some(ClientRole::Play { part, route, address }) => parts::play(*part, *route, address),
        Some(ClientRole::Time { place: Place::Host, width, address }) => measure::time(&Cpu, *width, address),
        Some(ClientRole::Time { place: Place::Gpu, width, address }) => {
            Cuda::find().and_then(|cuda| measure::time(&cuda, *width, address))
        }
    };
    common::exit_code("matmul_server", outcome)
}

fn choose_engine(options: &Options) -> Outcome {
    match if options.cpu { Err("--cpu was given".into()) } else { Cuda::find() } {
        Ok(cuda) => {
            println!("The server uses cuBLAS on {}.", cuda.device.describe());
            run(&cuda, &[Place::Host, Place::Gpu], 7168, options)
        }
        Err(reason) => {
            println!("The server uses the CPU and host memory: {reason}.");
            run(&Cpu, &[Place::Host], 512, options)
        }
    }
}

fn run(engine: &impl Engine, places: &[Place], default_width: u16, options: &Options) -> Outcome {
    tour::run(engine, Route::Ring, options.inject_fault)?;
    tour::run(engine, Route::Tcp, options.inject_fault)?;
    measure::run(engine, places, options.width.unwrap_or(default_width).into(), options.rounds.into())?;
    println!("\nEvery product matched ug's.");
    Ok(())
}
