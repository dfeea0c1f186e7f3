//! The `warpring` command. Its flags and JSON are stable; this module's Rust items are not.
#![allow(missing_docs, clippy::missing_safety_doc)]

pub(crate) mod any_end;
mod bench;
mod doctor;
mod groups;
mod inspect;
mod mps;
mod observe;
mod pair;
pub(crate) mod pattern;
mod pingpong;
mod pipe;
mod ranks;
mod round_trip;
mod run;
pub(crate) mod toolbox;
mod values;
mod verify;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;

use clap::{Parser, Subcommand};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Messages between processes through a ring in GPU or host memory.
#[derive(Parser)]
#[command(name = "warpring", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Time round trips to a second process, checking every payload
    Pingpong(pingpong::Arguments),
    /// Send a file, or standard input, through a ring
    Send(pipe::SendArguments),
    /// Receive what `send` sends, into a file or standard output
    Recv(pipe::RecvArguments),
    /// Measure every path over a sweep of sizes
    Bench(bench::Arguments),
    /// List the live rings, listeners and groups
    Ls(Format),
    /// Name the process that holds a job up, or show one group or ring
    Inspect(inspect::Arguments),
    /// Watch each group's calls and waits, and who is waited for
    Top(groups::top::Arguments),
    /// Report what this machine offers, and what would make it faster
    Doctor(Format),
    /// Check every ring path and every collective on this machine, and time the collectives beside NCCL
    Verify(verify::Arguments),
    /// Run an unchanged NCCL program, and serve the calls that warpring is faster at
    Run(run::Arguments),
}

#[derive(clap::Args)]
struct Format {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Format {
    /// Prints `value`, or the lines that `text` makes. A reader that has gone is no error.
    fn print(&self, value: &serde_json::Value, text: impl FnOnce() -> Vec<String>) -> Outcome {
        let lines = if self.json { vec![serde_json::to_string_pretty(value)?] } else { text() };
        match lines.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}")) {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// What to call this process, unless it is the first.
fn role() -> Option<String> {
    let rank = ranks::started_as().map(|(rank, _)| format!("rank {rank}"));
    rank.or_else(|| pair::is_second().then(|| "second process".into()))
}

/// A line on standard error, from the first process only.
fn note(text: impl std::fmt::Display) {
    if role().is_none() {
        _ = writeln!(std::io::stderr(), "{text}");
    }
}

fn complain(error: impl std::fmt::Display) {
    // One write, so that the lines of several processes stay apart.
    let line = format!("warpring{}: {error}\n", role().map_or(String::new(), |role| format!(" ({role})")));
    _ = std::io::stderr().write_all(line.as_bytes());
}

/// The command's own kernels run through cudarc, which would take the toolkit's stub for the driver. So it starts again
/// without the stub's folder.
fn avoid_stub() -> Outcome {
    let Some(stub) = crate::cuda::folder_of_stub() else { return Ok(()) };
    let path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let others = std::env::join_paths(std::env::split_paths(&path).filter(|folder| *folder != stub))?;
    Err(pair::same_command()?.env("LD_LIBRARY_PATH", others).exec().into())
}

/// Runs the command and returns its exit status. `launcher` starts this program again.
pub fn run(launcher: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let command = Arguments::parse_from(["warpring".into()].into_iter().chain(arguments.clone())).command;
    pair::COMMAND_LINE.get_or_init(|| [launcher, arguments].concat());
    // Another program keeps its environment.
    let prepared = if matches!(command, Command::Run(_)) { Ok(()) } else { avoid_stub() };
    let mut status = 0;
    let outcome = prepared.and_then(|()| match command {
        Command::Pingpong(arguments) => pingpong::run(&arguments),
        Command::Send(arguments) => pipe::send(&arguments),
        Command::Recv(arguments) => pipe::recv(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Ls(format) => inspect::list(&format),
        Command::Inspect(arguments) => inspect::run(&arguments),
        Command::Top(arguments) => groups::top::run(&arguments),
        Command::Doctor(format) => doctor::run(&format),
        Command::Verify(arguments) => verify::run(&arguments),
        Command::Run(arguments) => run::run(&arguments).map(|its_own| status = its_own),
    });
    match outcome {
        Ok(()) => status,
        Err(error) => {
            if !error.is::<mps::AlreadyReported>() {
                complain(error);
            }
            1
        }
    }
}
