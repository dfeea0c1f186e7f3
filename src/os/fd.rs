use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::fork;
use crate::error::During;

/// A descriptor that is closed in a forked child.
#[derive(Debug)]
pub(crate) struct Fd {
    raw: RawFd,
    generation: u64,
}

impl Fd {
    /// No fork happens while `open` runs, so it must not block.
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let ((), mut opened) = Self::open_many(|| Ok(((), vec![open()?])))?;
        Ok(opened.remove(0))
    }

    pub fn open_many<T, E>(open: impl FnOnce() -> Result<(T, Vec<OwnedFd>), E>) -> Result<(T, Vec<Self>), E> {
        let mut owned = fork::hold();
        let (value, opened) = open()?;
        owned.descriptors.extend(opened.iter().map(AsRawFd::as_raw_fd));
        Ok((
            value,
            opened.into_iter().map(|fd| Self { raw: fd.into_raw_fd(), generation: fork::generation() }).collect(),
        ))
    }

    pub fn raw(&self) -> RawFd {
        self.raw
    }

    pub fn duplicate(&self) -> std::io::Result<Self> {
        Self::open(|| self.as_fd().try_clone_to_owned())
    }

    pub fn new_event() -> crate::Result<Self> {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        Self::open(|| EventFd::from_flags(flags).map(OwnedFd::from)).during("create an eventfd")
    }

    pub fn raise_event(&self) {
        _ = nix::unistd::write(self, &1u64.to_ne_bytes());
    }

    /// Sleeps until the event is raised, and lowers it. It may return early.
    pub fn take_event(&self, limit: Duration) {
        if self.wait_readable(limit) {
            self.lower_event();
        }
    }

    pub fn lower_event(&self) {
        _ = nix::unistd::read(self, &mut [0; 8]);
    }

    /// Whether there is something to read, or a hang-up. A signal ends the wait early.
    pub fn wait_readable(&self, limit: Duration) -> bool {
        let mut watched = [PollFd::new(self.as_fd(), PollFlags::POLLIN)];
        ppoll(&mut watched, Some(limit.min(Duration::from_secs(3600)).into()), None) == Ok(1)
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open until `drop`. Every public call refuses a forked child before it gets here.
        unsafe { BorrowedFd::borrow_raw(self.raw) }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if self.generation == fork::generation() {
            let mut owned = fork::hold();
            owned.descriptors.remove(&self.raw);
            // SAFETY: this value owns the descriptor.
            unsafe { nix::libc::close(self.raw) };
        }
    }
}
