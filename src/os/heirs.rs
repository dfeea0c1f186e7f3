//! What a forked child finds where its parent's mappings were, and which children still have that.
//!
//! A pool's arrays are ordinary values to their program, so a child gets a private view of them. Any other mapping
//! leaves a guard, so that a stale pointer faults and does not find a later allocation.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd, RawFd};

use nix::fcntl::OFlag;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::fork;

/// `fork::hold` guards it.
pub(super) struct Estate {
    /// Each mapping's length by its address, with its file if a child is to see it.
    pub mappings: BTreeMap<usize, (usize, Option<RawFd>)>,
    /// For each fork, its number and a pipe that hangs up once the child and its own children have gone or have called
    /// `exec`. Without a pipe they may live for ever.
    heirs: Vec<(u64, Option<OwnedFd>)>,
    /// The child's end of that pipe, during a fork.
    token: Option<OwnedFd>,
}

impl Estate {
    pub const fn new() -> Self {
        Self { mappings: BTreeMap::new(), heirs: Vec::new(), token: None }
    }

    pub fn before_fork(&mut self, number: u64) {
        if self.mappings.values().any(|(_, file)| file.is_some()) {
            self.forget_the_dead();
            let (pipe, token) = nix::unistd::pipe2(OFlag::O_CLOEXEC).ok().unzip();
            self.heirs.push((number, pipe));
            self.token = token;
        }
    }

    pub fn in_parent(&mut self) {
        self.token = None;
    }

    /// It frees no memory, which is not safe if the parent had other threads.
    pub fn in_child(&mut self) {
        for (&start, &(len, file)) in &self.mappings {
            let (access, kind) = match file {
                Some(_) => (libc::PROT_READ | libc::PROT_WRITE, 0),
                None => (libc::PROT_NONE, libc::MAP_ANONYMOUS),
            };
            let flags = kind | libc::MAP_PRIVATE | libc::MAP_NORESERVE | libc::MAP_FIXED_NOREPLACE;
            // SAFETY: it replaces no mapping.
            unsafe { libc::mmap(start as *mut _, len, access, flags, file.unwrap_or(-1), 0) };
        }
        self.heirs.clear();
        std::mem::forget(std::mem::replace(self, Self::new()));
    }

    fn forget_the_dead(&mut self) {
        let is_open =
            |pipe: &OwnedFd| poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) != Ok(1);
        self.heirs.retain(|(_, pipe)| pipe.as_ref().is_none_or(is_open));
    }
}

/// The numbers of the forks whose children may still read a pool, in order. `fork::count` was that after each.
pub(crate) fn living() -> Vec<u64> {
    let estate = &mut fork::hold().estate;
    estate.forget_the_dead();
    estate.heirs.iter().map(|&(number, _)| number).collect()
}
