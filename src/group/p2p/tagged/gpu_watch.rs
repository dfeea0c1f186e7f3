//! The failures of a rank's tagged messages on its GPUs. It takes no route's lock.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use super::peers::Peers;
use crate::group::p2p::watched::Watched;
use crate::os::lock;
use crate::rendezvous::Shared;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct GpuWatch {
    /// Each with its peer, and whether its kernels can wait.
    ends: Mutex<Vec<(usize, Watched, bool)>>,
    has_ends: AtomicBool,
    /// Why a transfer that was queued may not have run.
    pub failure: OnceLock<Error>,
}

impl GpuWatch {
    pub fn add(&self, peer: usize, end: &Shared, can_wait: bool) {
        lock(&self.ends).push((peer, Watched::of(end), can_wait));
        self.has_ends.store(true, Relaxed);
    }

    /// Every end is asked, since that lets its stream go.
    #[inline]
    pub fn check(&self, peers: &Peers) -> Result<()> {
        if self.has_ends.load(Relaxed) {
            let failure_of =
                |(peer, end, _): &(_, Watched, _)| Some((*peer, end.failure()?, end.has_failed_behind_another()));
            let failures = Vec::from_iter(lock(&self.ends).iter().filter_map(failure_of));
            for (peer, error, is_own) in failures {
                self.failure.get_or_init(|| if is_own { error } else { peers.name_ranks(peer, error) });
            }
        }
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub fn has_failed_behind_another(&self) -> bool {
        lock(&self.ends).iter().any(|(_, end, _)| end.has_failed_behind_another())
    }

    /// The calls that wait then fail, and a receive holds its stream.
    pub fn give_up(&self) {
        lock(&self.ends).iter().filter(|(.., can_wait)| *can_wait).for_each(|(_, end, _)| end.give_up());
    }

    pub fn note_abort(&self) {
        lock(&self.ends).iter().for_each(|(_, end, _)| end.note_abort());
    }
}
