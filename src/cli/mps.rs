//! Runs the command again under an MPS daemon of its own, and stops the daemon afterwards.

use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::Outcome;
use super::pair::same_command;
use crate::os::fork;

pub(super) const CONTROL: &str = "nvidia-cuda-mps-control";
const INSIDE: &str = "WARPRING_UNDER_PRIVATE_MPS";

/// A failure that another process has printed.
#[derive(Debug, thiserror::Error)]
#[error("another process failed")]
pub(super) struct AlreadyReported;

/// `None` if this process should do the work itself.
pub(super) fn rerun_if(wanted: bool) -> Option<Outcome> {
    (wanted && std::env::var_os(INSIDE).is_none()).then(|| {
        outlive_signals()?;
        let daemon = Daemon::start()?;
        let status = daemon.configure(&mut same_command()?).env(INSIDE, "1").status()?;
        match status.code() {
            Some(0) => Ok(()),
            Some(_) => Err(AlreadyReported.into()),
            None => Err(format!("the run under MPS ended early ({status})").into()),
        }
    })
}

/// Ctrl-C reaches the child too, and this process must stay to stop the daemon.
fn outlive_signals() -> Outcome {
    extern "C" fn ignore(_: i32) {}
    let action = SigAction::new(SigHandler::Handler(ignore), SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        // SAFETY: the handler does nothing.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

struct Daemon {
    home: PathBuf,
}

impl Daemon {
    fn start() -> Outcome<Self> {
        let daemon = Self { home: std::env::temp_dir().join(format!("warpring-mps-{:x}", fork::process_token())) };
        std::fs::DirBuilder::new()
            .mode(0o700)
            .create(&daemon.home)
            .map_err(|error| format!("cannot create {:?}: {error}", daemon.home))?;
        match daemon.control().arg("-d").stdin(Stdio::null()).status() {
            Ok(status) if status.success() => Ok(daemon),
            Ok(status) => Err(format!("--mps: `{CONTROL} -d` failed ({status})").into()),
            Err(error) => Err(format!("--mps needs `{CONTROL}`, which comes with the NVIDIA driver: {error}").into()),
        }
    }

    fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("CUDA_MPS_PIPE_DIRECTORY", &self.home).env("CUDA_MPS_LOG_DIRECTORY", &self.home)
    }

    fn control(&self) -> Command {
        let mut command = Command::new(CONTROL);
        self.configure(&mut command).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Ok(mut control) = self.control().stdin(Stdio::piped()).spawn() {
            _ = control.stdin.take().map(|mut input| input.write_all(b"quit\n"));
            _ = control.wait();
        }
        _ = std::fs::remove_dir_all(&self.home);
    }
}
