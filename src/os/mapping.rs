use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};

use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::fstat;

use super::fork::{self, ParentOnly};
use super::{Fd, headroom};
use crate::error::During;
use crate::{Error, Result};

/// A shared mapping of a sealed memfd. A named segment would survive SIGKILL and block the restart.
pub(crate) struct Mapping(ParentOnly<MmapRaw>);

impl Mapping {
    /// A zeroed file whose pages all exist, so that touching it later cannot raise SIGBUS.
    pub fn create_file(bytes: usize) -> Result<Fd> {
        require_headroom(bytes)?;
        let file = create_memfd(c"warpring")?;
        commit(file.as_fd(), 0, bytes)?;
        seal(&file, SealFlag::F_SEAL_GROW).map(|()| file)
    }

    /// An empty one, which `commit` lengthens.
    pub fn create_growing_file(name: &CStr) -> Result<Fd> {
        let file = create_memfd(name)?;
        seal(&file, SealFlag::empty()).map(|()| file)
    }

    /// Whether a peer's file has `bytes` and can never lose them.
    pub fn is_sound(file: &impl AsFd, bytes: usize) -> bool {
        fcntl(file, FcntlArg::F_GET_SEALS).is_ok_and(|seals| seals & SealFlag::F_SEAL_SHRINK.bits() != 0)
            && fstat(file).is_ok_and(|status| status.st_size as u64 >= bytes as u64)
    }

    pub fn new(file: &Fd, bytes: usize) -> Result<Self> {
        Self::of_range(file.as_fd(), 0, bytes)
    }

    pub fn of_range(file: BorrowedFd, start: u64, bytes: usize) -> Result<Self> {
        let map = {
            let mut owned = fork::hold();
            let map =
                MmapOptions::new().offset(start).len(bytes).map_raw(&file).during(format_args!("map {bytes} bytes"))?;
            map.advise(Advice::DontFork).during("keep a mapping from forked children")?;
            owned.estate.mappings.insert(map.as_ptr().addr(), (bytes, None));
            map
        };
        // Keeps page faults off the data path. Kernels before 5.14 lack it, and fault on first use.
        _ = map.advise(Advice::PopulateWrite);
        Ok(Self(ParentOnly::new(map)))
    }

    pub fn pass_to_children(&self) -> Result<()> {
        self.0.advise(Advice::DoFork).during("pass a mapping to forked children")
    }

    /// A forked child gets a private view at the same address. `file` is the one that it maps, from its start.
    pub fn bequeath(&self, file: &Fd) -> Bequest {
        fork::hold().estate.mappings.insert(self.start().addr(), (self.len(), Some(file.raw())));
        Bequest(self.start().addr())
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            fork::hold().estate.mappings.remove(&self.start().addr());
        }
    }
}

/// It must be dropped before its mapping and its file.
pub(crate) struct Bequest(usize);

impl Drop for Bequest {
    fn drop(&mut self) {
        fork::hold().estate.mappings.remove(&self.0);
    }
}

fn create_memfd(name: &CStr) -> Result<Fd> {
    Fd::open(|| memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)).during("create a memfd")
}

/// It can then never shrink.
fn seal(file: &Fd, more: SealFlag) -> Result<()> {
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL | more;
    fcntl(file, FcntlArg::F_ADD_SEALS(seals)).during("seal a memfd").map(drop)
}

/// A range of a file that cannot be written through this view. A forked child does not get it.
pub(crate) fn view_to_read(file: BorrowedFd, start: usize, len: usize) -> Result<MmapRaw> {
    let _no_fork = fork::hold();
    let view = MmapOptions::new().offset(start as u64).len(len).map_raw_read_only(&file);
    view.and_then(|view| view.advise(Advice::DontFork).map(|()| view)).during(format_args!("map {len} bytes"))
}

/// A range of a file, where a write changes only this view.
pub(crate) fn private_view(file: &Fd, start: usize, len: usize) -> Result<MmapRaw> {
    // SAFETY: no reference is made to it.
    let view = unsafe { MmapOptions::new().offset(start as u64).len(len).no_reserve_swap().map_copy(&file.as_fd()) };
    view.map(MmapRaw::from).during(format_args!("map {len} bytes"))
}

pub(crate) fn require_headroom(bytes: usize) -> Result<()> {
    let short = headroom().filter(|&(free, _)| free < bytes as u64);
    short.map_or(Ok(()), |(free, whose)| Err(lack_of(bytes, format!("{whose} leaves {free}"))))
}

/// Gives a range of a memfd its pages.
pub(crate) fn commit(file: BorrowedFd, start: usize, bytes: usize) -> Result<()> {
    // In steps, because a signal undoes the step that it interrupts.
    const STEP: usize = 2 << 20;
    for at in (0..bytes).step_by(STEP) {
        while let Err(errno) =
            fallocate(file, FallocateFlags::empty(), (start + at) as i64, STEP.min(bytes - at) as i64)
        {
            if errno != Errno::EINTR {
                return Err(lack_of(bytes, format!("the kernel refused them: {}", errno.desc())));
            }
        }
    }
    Ok(())
}

fn lack_of(bytes: usize, reason: String) -> Error {
    Error::OutOfMemory { bytes: bytes as u64, kind: "host", reason }
}
