//! A process's count of its calls. It lies in a file, so that `warpring run` can speak for a process that was killed.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapRaw;

use crate::os::fork::{self, PerProcess};

/// The variable that names their folder.
pub(crate) const TALLIES: &str = "WARPRING_TALLIES";

#[derive(Default)]
#[repr(C)]
pub struct Tally {
    served: AtomicU64,
    calls: AtomicU64,
    /// Zero once it has been reported.
    process: AtomicU64,
}

static OWN: PerProcess<OnceLock<&'static Tally>> = PerProcess::new();

impl Tally {
    #[inline]
    pub fn of_process() -> &'static Self {
        OWN.get().get_or_init(|| {
            let tally = Self::create().unwrap_or_else(|| Box::leak(Box::default()));
            tally.process.store(std::process::id().into(), Relaxed);
            tally
        })
    }

    fn create() -> Option<&'static Self> {
        let path = PathBuf::from(std::env::var_os(TALLIES)?).join(format!("{:x}", fork::random()));
        std::fs::write(&path, [0; size_of::<Self>()]).ok().and_then(|()| Self::open(&path))
    }

    /// It stays mapped.
    pub(crate) fn open(path: &Path) -> Option<&'static Self> {
        let map = MmapRaw::map_raw(&File::options().read(true).write(true).open(path).ok()?).ok()?;
        // SAFETY: it is long enough and never unmapped, and a tally has only atomics.
        (map.len() >= size_of::<Self>()).then(|| unsafe { &*std::mem::ManuallyDrop::new(map).as_ptr().cast() })
    }

    #[inline]
    pub fn note_call(&self) {
        self.calls.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(super) fn note_served(&self, calls: usize) {
        self.served.fetch_add(calls as u64, Relaxed);
    }

    /// Only if this process has used NCCL.
    pub fn report_own() {
        OWN.get().get().inspect(|tally| tally.report());
    }

    pub(crate) fn report(&self) {
        let (served, calls) = (self.served.load(Relaxed), self.calls.load(Relaxed));
        if let process @ 1.. = self.process.swap(0, Relaxed) {
            let line = format!("warpring served {served} of {calls} NCCL calls in process {process}\n");
            _ = nix::unistd::write(std::io::stderr(), line.as_bytes());
        }
    }
}
