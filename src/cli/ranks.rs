//! A group of processes that run the same command: rank 0 starts the others with the same arguments.

use std::cell::RefCell;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use super::Outcome;
use super::mps::AlreadyReported;
use super::pair::{TIMEOUT, first_has_gone, same_command};
use crate::os::fork;
use crate::wait::interrupt::interruptible;
use crate::{Error, Group};

/// Holds a started process's rank, a space, and the group's name.
const MEMBER: &str = "WARPRING_STARTED_RANK";
/// Once a group has failed its kernels end at once, so a rank that outlasts this is stuck and not busy.
pub(super) const GRACE: Duration = Duration::from_secs(5);

/// This process's rank and its group's name, if rank 0 started it.
pub(super) fn started_as() -> Option<(usize, String)> {
    let member = std::env::var(MEMBER).ok()?;
    let (rank, name) = member.split_once(' ')?;
    Some((rank.parse().ok()?, name.into()))
}

/// Runs `work` in `size` processes. Rank 0 gets its result once all have succeeded, and the others get `None`.
pub(super) fn run<T>(size: usize, work: impl FnOnce(Group) -> Outcome<T>) -> Outcome<Option<T>> {
    if let Some((rank, name)) = started_as() {
        return match interruptible(&first_has_gone, || Group::join(&name, rank, size, TIMEOUT)) {
            Err(Error::Interrupted) => Err(AlreadyReported.into()),
            joined => work(joined?).map(|_| None),
        };
    }
    let (name, mut others) = (format!("ranks-{:x}", fork::process_token()), Ranks::starting_at(1));
    let outcome = others.start(&name, size).and_then(|()| others.join(&name, size)).and_then(work);
    let ended = others.finish(if outcome.is_ok() { TIMEOUT } else { GRACE });
    outcome.and_then(|result| ended.map(|()| Some(result)))
}

/// The processes of consecutive ranks.
pub(super) struct Ranks {
    first: usize,
    pub children: Vec<Child>,
}

impl Ranks {
    pub fn starting_at(first: usize) -> Self {
        Self { first, children: Vec::new() }
    }

    fn start(&mut self, name: &str, size: usize) -> Outcome {
        for rank in self.first..size {
            let mut command = same_command()?;
            let child = command.env(MEMBER, format!("{rank} {name}")).stdin(Stdio::piped()).stdout(Stdio::null());
            self.children.push(child.spawn().map_err(|error| format!("cannot start rank {rank}: {error}"))?);
        }
        Ok(())
    }

    /// The group cannot see the death of a rank that has not connected yet, so this looks for one.
    fn join(&mut self, name: &str, size: usize) -> Outcome<Group> {
        let others = RefCell::new(self);
        let has_failed = || !others.borrow_mut().failures().is_empty();
        match interruptible(&has_failed, || Group::join(name, 0, size, TIMEOUT)) {
            Err(Error::Interrupted) => Err(others.borrow_mut().failures().join(", ").into()),
            joined => Ok(joined?),
        }
    }

    /// Names each rank that has ended badly so far.
    fn failures(&mut self) -> Vec<String> {
        let failure = |(child, rank): (&mut Child, usize)| {
            let status = child.try_wait().ok()?.filter(|status| !status.success())?;
            Some(format!("rank {rank} failed ({status})"))
        };
        self.children.iter_mut().zip(self.first..).filter_map(failure).collect()
    }

    /// Kills the ranks that outlast `patience`, since one would keep an MPS daemon, and this command, from ending.
    pub fn finish(mut self, patience: Duration) -> Outcome {
        let is_running = |child: &mut Child| matches!(child.try_wait(), Ok(None));
        // A rank that is still joining takes this for the end of rank 0.
        self.children.iter_mut().for_each(|child| drop(child.stdin.take()));
        let started = Instant::now();
        while self.children.iter_mut().any(is_running) && started.elapsed() < patience {
            std::thread::sleep(Duration::from_millis(5));
        }
        let mut failures = self.failures();
        for (child, rank) in self.children.iter_mut().zip(self.first..) {
            if is_running(child) {
                _ = child.kill();
                failures.push(format!("rank {rank} did not end, and was killed"));
            }
        }
        if failures.is_empty() { Ok(()) } else { Err(failures.join(", ").into()) }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn others(scripts: &[&str]) -> Ranks {
        let children = scripts.iter().map(|script| Command::new("sh").args(["-c", script]).spawn().unwrap());
        Ranks { first: 1, children: children.collect() }
    }

    #[test]
    fn a_rank_that_fails_or_never_ends_is_named() {
        others(&["exit 0", "exit 0"]).finish(TIMEOUT).unwrap();
        let failed = others(&["exit 0", "exit 3"]).finish(TIMEOUT).unwrap_err();
        assert_eq!(failed.to_string(), "rank 2 failed (exit status: 3)");
        let stuck = others(&["exec sleep 600"]).finish(Duration::from_millis(30)).unwrap_err();
        assert_eq!(stuck.to_string(), "rank 1 did not end, and was killed");
    }

    #[test]
    fn a_rank_that_dies_before_it_connects_ends_the_join() {
        let folder = tempfile::tempdir().unwrap();
        let error = others(&["exit 3"]).join(folder.path().join("g").to_str().unwrap(), 2).unwrap_err();
        assert_eq!(error.to_string(), "rank 1 failed (exit status: 3)");
    }
}
