//! The work behind a hold runs on spoiled values once it is freed. This program knows that, but its consumers and the
//! ranks of its other groups do not, so none of that work may reach them.
//!
//! Every producer and group is told, which marks the calls that it has queued. Their kernels fail instead of sending if
//! they find that a call has failed on their GPU meanwhile: see the two `follows_failure` under cuda/kernels/.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};

use super::{FailureHold, NO_STREAM, Owner, Release};
use crate::RawStream;
use crate::cuda::Event;
use crate::cuda::reclaim::{Activity, Work};
use crate::os::lock;

static FAILURE_EPOCH: AtomicU64 = AtomicU64::new(0);

/// For sends that the CPU makes. It changes before any work on spoiled values can run.
pub(crate) fn failure_epoch() -> u64 {
    FAILURE_EPOCH.load(SeqCst)
}

impl FailureHold {
    /// Frees those whose failure the program is being told, or that are about to go.
    pub fn free_told(told: &[Arc<Self>]) {
        let can_hold = || told.iter().filter(|hold| hold.owner != Owner::Producer);
        let news: Vec<_> =
            can_hold().filter(|hold| !hold.has_reported.swap(true, Relaxed) || hold.is_stalled()).collect();
        let sends = |hold: &Arc<Self>| !matches!(hold.owner, Owner::Consumer(_)) && !hold.has_spoiled();
        let mut marked = if news.is_empty() { Vec::new() } else { Self::all() };
        marked.retain(sends);
        FAILURE_EPOCH.fetch_add(news.iter().any(|hold| hold.has_spoiled()).into(), SeqCst);
        marked.iter().for_each(|hold| hold.free());
        can_hold().for_each(|hold| hold.free());
        news.iter().for_each(|hold| hold.catch_up_on_own_stream(&marked));
    }

    /// Its owner is about to go. If that has nothing queued, nothing can fail for it.
    pub(crate) fn note_last_work(&self, activity: &Mutex<Activity>) {
        self.has_reported.fetch_or(lock(activity).is_idle(), Relaxed);
    }

    fn has_spoiled(&self) -> bool {
        self.with_site(|site| Some(site.has_spoiled())) == Some(true)
    }

    /// A binding knows its program's current stream. Otherwise that of the failed call is the best guess.
    fn catch_up_on_own_stream(&self, marked: &[Arc<Self>]) {
        let (Release::ByError, Some((gpu, _)), stream) = (self.release, self.gpu, self.stream.load(Relaxed)) else {
            return;
        };
        let replayed = Vec::from_iter(marked.iter().filter(|hold| hold.replayed_on() == Some(gpu)));
        // SAFETY: its owner keeps its last stream, unless that is short-lived, and then this gets another.
        let catch_up = |stream| replayed.iter().try_for_each(|hold| hold.catch_up(&unsafe { RawStream::new(stream) }));
        // A context that refuses this runs no replay either.
        _ = match self.is_stream_short_lived.load(Relaxed) {
            _ if stream == NO_STREAM || replayed.is_empty() => Ok(()),
            false => catch_up(stream as *mut _),
            true => Event::after_all_work(gpu)
                .and_then(|event| Work::Before(event.into()).end_with(gpu, |stream| catch_up(stream.0.cast())))
                .map(drop),
        };
    }
}
