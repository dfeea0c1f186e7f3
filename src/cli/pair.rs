//! Two processes that run the same command: the first starts the second with the same arguments.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use super::Outcome;
use super::mps::AlreadyReported;
use crate::os::fork;
use crate::rendezvous::Name;
use crate::{Channel, Error, Group, Listener, RingSpec};

const SECOND: &str = "WARPRING_SECOND_PROCESS";
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn is_second() -> bool {
    std::env::var_os(SECOND).is_some()
}

pub(super) static COMMAND_LINE: OnceLock<Vec<OsString>> = OnceLock::new();

/// This program with the arguments that it was given.
pub(super) fn same_command() -> Outcome<Command> {
    let (program, arguments) = COMMAND_LINE.get().and_then(|line| line.split_first()).ok_or("no command line")?;
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(command)
}

/// Watches for a millisecond. The first process holds the standard input of those that it starts open.
pub(super) fn first_has_gone() -> bool {
    let stdin = std::io::stdin();
    poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], 1u8) == Ok(1)
}

pub(super) struct Pair {
    /// `None` in the second process.
    child: Option<Child>,
    name: String,
    channels: u32,
}

impl Pair {
    pub fn start() -> Outcome<Self> {
        if let Ok(name) = std::env::var(SECOND) {
            return Ok(Self { child: None, name, channels: 0 });
        }
        let name = format!("pair-{:x}", fork::process_token());
        let child = same_command()?.env(SECOND, &name).stdin(Stdio::piped()).stdout(Stdio::null()).spawn();
        let child = child.map_err(|error| format!("cannot start a second process: {error}"))?;
        Ok(Self { child: Some(child), name, channels: 0 })
    }

    pub fn is_first(&self) -> bool {
        self.child.is_some()
    }

    /// A fresh channel, on which this side receives through a ring made to `spec`.
    pub fn channel(&mut self, spec: RingSpec) -> Outcome<Channel> {
        self.channels += 1;
        let name = format!("{}-{}", self.name, self.channels);
        let Some(child) = &mut self.child else {
            // The first process never kills this one, which may be a busy MPS client, so it must notice.
            while !Name::resolve(&name)?.path.exists() {
                if first_has_gone() {
                    return Err(AlreadyReported.into());
                }
            }
            return Ok(Channel::open(&name, spec, TIMEOUT)?);
        };
        let (mut listener, started) = (Listener::bind(&name, spec)?, Instant::now());
        loop {
            match listener.accept(Duration::from_millis(100)) {
                Err(Error::TimedOut { .. }) if started.elapsed() < TIMEOUT => {}
                accepted => return Ok(accepted?),
            }
            if let Some(status) = child.try_wait()? {
                return Err(format!("the second process ended early ({status})").into());
            }
        }
    }

    /// A fresh group of the two, in which the first is rank 0.
    pub fn group(&mut self) -> Outcome<Group> {
        self.channels += 1;
        Ok(Group::join(&format!("{}-{}", self.name, self.channels), (!self.is_first()).into(), 2, TIMEOUT)?)
    }

    /// Waits for the second process, which must have succeeded too.
    pub fn finish(self) -> Outcome {
        match self.child.map(|mut child| child.wait()).transpose()? {
            Some(status) if !status.success() => Err(format!("the second process failed ({status})").into()),
            _ => Ok(()),
        }
    }
}

/// Returns once the other process has come here too.
pub(super) fn barrier(channel: &mut Channel) -> Outcome {
    channel.send(&[], TIMEOUT)?;
    channel.consumer().recv_into(&mut [], TIMEOUT)?;
    Ok(())
}
