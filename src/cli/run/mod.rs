//! `warpring run`: starts a program with our library in front of its NCCL.

mod child;
mod find;
mod front;

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Outcome, complain};
use crate::nccl::api::Nccl;
use crate::nccl::{SERVE, TALLIES, Tally};
use crate::os::fork;
use crate::rendezvous::Name;

/// vLLM and SGLang open the file that these name, and not what the loader has.
const ENGINES: [&str; 2] = ["VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH"];

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The real NCCL, or a folder that has it [default: the one that the program would load]
    #[arg(long, value_name = "PATH")]
    nccl: Option<PathBuf>,
    /// Which calls to serve
    #[arg(long, value_enum, default_value_t = Serve::Auto)]
    serve: Serve,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Serve {
    /// Those at which warpring is faster on this machine
    Auto,
    /// Those of every size, so that a sum does not depend on the batch
    All,
}

/// Gives the program's exit status.
pub(super) fn run(arguments: &Arguments) -> Outcome<u8> {
    let chosen = arguments.nccl.as_deref().map(chosen_nccl).transpose()?;
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    let tallies = stand_in_front(&mut command, arguments, chosen)
        .inspect_err(|why| complain(format_args!("the program runs without warpring: {why}")));
    let outcome = child::run(command);
    if let Ok(folder) = tallies {
        let files = Vec::from_iter(std::fs::read_dir(&folder).into_iter().flatten().flatten());
        files.iter().filter_map(|file| Tally::open(&file.path())).for_each(Tally::report);
        if files.is_empty() && outcome.is_ok() {
            complain("served nothing, since no process loaded NCCL through warpring and made a communicator");
        }
        _ = std::fs::remove_dir_all(folder);
    }
    Ok(match outcome {
        Ok(status) => child::pass_on(status),
        Err(error) => {
            complain(format_args!("cannot run {}: {error}", arguments.command[0].display()));
            // As a shell says it.
            if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }
        }
    })
}

fn chosen_nccl(path: &Path) -> Outcome<PathBuf> {
    let file = find::in_or_at(path).ok_or_else(|| format!("--nccl: there is no NCCL at {}", path.display()))?;
    Nccl::open(file.as_os_str()).map_err(|error| format!("--nccl: {error}"))?;
    Ok(file)
}

/// Gives the folder for the processes' tallies. After an error the command is as it was.
fn stand_in_front(command: &mut Command, arguments: &Arguments, chosen: Option<PathBuf>) -> Outcome<PathBuf> {
    let real = chosen.or_else(|| find::for_command(&arguments.command));
    let real = real.ok_or("it has no NCCL that could be found; name one with --nccl")?;
    let (version, front) = (Nccl::open(real.as_os_str())?.version(), front::make(&find::own_library()?, &real)?);
    // A preload that does not load would keep every process from starting.
    Nccl::open(front.as_os_str())?;
    let tallies = Name::directory().map(std::path::absolute)??.join(format!("run-{:x}", fork::random()));
    std::fs::create_dir(&tallies).map_err(|error| format!("cannot create {tallies:?}: {error}"))?;
    let preloads = find::preloads().into_iter().filter(|file| !find::is_nccl(file)).chain([front.clone()]);
    command.env("LD_PRELOAD", env::join_paths(preloads)?).env(TALLIES, &tallies);
    command.env(SERVE, if arguments.serve == Serve::All { "all" } else { "auto" });
    command.envs(ENGINES.into_iter().filter(|name| env::var_os(name).is_some()).map(|name| (name, &front)));
    complain(format_args!("in front of NCCL {version}, {}", real.display()));
    Ok(tallies)
}
