//! A lock on one byte of a file, by which other processes can tell that its holder is alive.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};

use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use super::fork;
use crate::Result;
use crate::error::During;

/// The lock belongs to an open file that only this mapping keeps open, so it costs no descriptor.
pub(crate) struct Presence {
    _mapping: MmapRaw,
}

impl Presence {
    /// It ends with this process. Its holder must not drop it in a forked child.
    pub fn of_process(file: BorrowedFd, byte: u64) -> Result<Self> {
        Self::new(file, byte, Advice::DontFork)
    }

    /// It lasts until forked children have let go of it too.
    pub fn inherited(file: BorrowedFd, byte: u64) -> Result<Self> {
        Self::new(file, byte, Advice::Normal)
    }

    fn new(file: BorrowedFd, byte: u64, advice: Advice) -> Result<Self> {
        let _no_fork = fork::hold();
        let own = File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).during("open shared memory again")?;
        fcntl(&own, FcntlArg::F_OFD_SETLK(&lock_on(byte, libc::F_RDLCK))).during("lock shared memory")?;
        let mapping = MmapOptions::new().len(1).map_raw_read_only(&own).during("map shared memory")?;
        mapping.advise(advice).during("keep a mapping from forked children")?;
        drop(own);
        // Some sandboxes only imitate Linux, and the living must never pass for dead.
        let is_kept = if Self::exists(file, byte) { Ok(()) } else { Err(nix::errno::Errno::ENOLCK) };
        is_kept.during("keep a lock on shared memory").map(|()| Self { _mapping: mapping })
    }

    /// Whether any process holds one, this one included. In doubt it says yes.
    pub fn exists(file: BorrowedFd, byte: u64) -> bool {
        let mut lock = lock_on(byte, libc::F_WRLCK);
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_err() || lock.l_type != libc::F_UNLCK as libc::c_short
    }
}

fn lock_on(byte: u64, kind: libc::c_int) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: 0, l_start: byte as _, l_len: 1, l_pid: 0 }
}
