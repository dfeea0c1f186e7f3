//! A kernel that has failed holds its stream until the program has been told, so that nothing uses its output.
//! cuda/kernels/common/hold.cuh is the GPU's half.

mod deadline;
mod downstream;
mod release;

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
use std::time::Duration;

pub(crate) use downstream::failure_epoch;
pub(crate) use release::await_stream;
pub use release::{Notifier, Release};

use super::sealed::Stream;
use super::tick::Tick;
use super::{RawStream, Turn};
use crate::cuda::{StreamHandle, call};
use crate::error::Id;
use crate::layout::HoldWords;
use crate::os::fork::{ParentOnly, PerProcess};
use crate::os::lock;
use crate::{Error, Gpu, Result};

/// A call's timeout can be far shorter than a program takes to make its next call.
const LEAST_PATIENCE: Duration = Duration::from_secs(10);
/// `REPLAYED` in the kernel.
const REPLAYED: u32 = u32::MAX;
const NO_STREAM: usize = usize::MAX;

static HOLDS: PerProcess<Mutex<Vec<Weak<FailureHold>>>> = PerProcess::new();

/// An end or a group. The monitor asks it, so it may only read host memory.
pub(crate) trait HoldSite: Send + Sync + 'static {
    fn words(&self) -> &HoldWords;

    /// Why it has failed, or is bound to.
    fn cause(&self) -> Option<Error>;

    /// Whether work that its program has queued may have run on a wrong value.
    fn has_spoiled(&self) -> bool;
}

/// Whose a hold is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    /// Its kernels never hold a stream. They only fail behind those that have.
    Producer,
    Consumer(Id),
    /// With the id of the group that it was made from.
    Group(Id, Id),
}

/// The state of one end's or group's holds.
pub struct FailureHold {
    /// `None` once its owner has gone.
    site: RwLock<Option<Box<dyn HoldSite>>>,
    /// And where that GPU finds the words.
    gpu: Option<(Gpu, u64)>,
    release: Release,
    owner: Owner,
    /// A copy of the word that takes no lock. It may lag, which lets through only a call that races the telling.
    told: AtomicU32,
    /// That of its owner's last eager call.
    stream: AtomicUsize,
    is_stream_short_lived: AtomicBool,
    has_reported: AtomicBool,
    is_in_graph: AtomicBool,
    has_keeper: AtomicBool,
}

/// A kernel that waits.
struct Stall {
    cause: Error,
    told: u64,
    patience: Duration,
}

impl FailureHold {
    /// Every one of this process.
    pub fn all() -> Vec<Arc<Self>> {
        lock(HOLDS.get()).iter().filter_map(Weak::upgrade).collect()
    }

    fn with_site<T>(&self, action: impl FnOnce(&dyn HoldSite) -> Option<T>) -> Option<T> {
        action(self.site.read().unwrap_or_else(PoisonError::into_inner).as_deref()?)
    }

    /// What a launch gives the kernel's `hold_stream`.
    #[inline]
    pub(crate) fn mark_for(&self, turn: &Turn) -> u32 {
        if !turn.is_capturing {
            self.is_stream_short_lived.store(turn.is_short_lived(), Relaxed);
        }
        self.mark(turn.stream, turn.is_capturing)
    }

    #[inline]
    fn mark(&self, stream: StreamHandle, is_capturing: bool) -> u32 {
        if is_capturing {
            self.is_in_graph.store(true, Relaxed);
            return REPLAYED;
        }
        self.stream.store(stream.0.addr(), Relaxed);
        self.told.load(Relaxed).wrapping_add(1)
    }

    /// Whether `error` reports this one's failure. One death fails every group of that rank, and a thread that
    /// `speaks_for_all` need not hear of it from each.
    pub fn is_reported_by(&self, error: &Error, speaks_for_all: impl Fn() -> bool) -> bool {
        let is_about_it = match self.owner {
            Owner::Consumer(id) | Owner::Group(id, _) if id == error.id() => true,
            Owner::Group(_, first) => {
                (first == error.id() || matches!(error, Error::PeerDied { rank: Some(_), .. })) && speaks_for_all()
            }
            _ => false,
        };
        let is_alike = |cause: Error| std::mem::discriminant(&cause) == std::mem::discriminant(error);
        is_about_it && self.with_site(|site| site.cause()).is_some_and(is_alike)
    }

    fn stall_at(site: &dyn HoldSite) -> Option<Stall> {
        let (held, told) = (site.words().held.load(Relaxed), site.words().told.load(Relaxed));
        // The cause can be recorded a moment after the hold has begun.
        let cause = (told.checked_add(1) == Some(held >> 32)).then(|| site.cause())??;
        Some(Stall { cause, told, patience: Duration::from_millis(held & 0xffff_ffff).max(LEAST_PATIENCE) })
    }

    /// Whether a kernel is holding its stream now.
    pub fn is_stalled(&self) -> bool {
        self.stalled_by().is_some()
    }

    /// The failure for which one is.
    pub fn stalled_by(&self) -> Option<Error> {
        self.with_site(Self::stall_at).map(|stall| stall.cause)
    }

    /// Whether the program has been told of its failure.
    pub fn was_reported(&self) -> bool {
        self.has_reported.load(Relaxed)
    }

    /// Lets every call go that has been launched, and every replay until `catch_up`.
    fn free(&self) {
        if let Some(before) = self.with_site(|site| Some(site.words().told.fetch_add(1, Relaxed))) {
            self.told.fetch_max(before as u32 + 1, Relaxed);
        }
    }

    /// The GPU on which a graph may replay its calls.
    pub fn replayed_on(&self) -> Option<Gpu> {
        self.gpu.filter(|_| self.is_in_graph.load(Relaxed)).map(|(gpu, _)| gpu)
    }

    /// Replays that follow `stream`'s work so far count as new calls, since their program goes on as if all were well.
    pub fn catch_up(&self, stream: &RawStream) -> Result<()> {
        let Some((gpu, words)) = self.gpu else { return Ok(()) };
        let (_entered, stream) = (gpu.enter()?, StreamHandle(stream.handle().cast()));
        if stream.is_capturing()? {
            return Ok(());
        }
        let caught_up = words + offset_of!(HoldWords, caught_up) as u64;
        // SAFETY: the site is still there, and one that a graph has used stays pinned until the GPU is idle.
        let write = |told| unsafe { call!(cuStreamWriteValue64_v2(stream.0, caught_up, told, 0)) };
        self.with_site(|site| Some(write(site.words().told.load(Relaxed)))).unwrap_or(Ok(()))
    }
}

/// Its owner's calls hold their stream when they fail. Dropping it lets all of them go.
pub struct Holding(ParentOnly<Started>);

struct Started {
    hold: Arc<FailureHold>,
    _tick: Option<Tick>,
}

impl Holding {
    pub(crate) fn start(site: impl HoldSite, gpu: Option<(Gpu, u64)>, release: Release, owner: Owner) -> Result<Self> {
        let (site, stream) = (RwLock::new(Some(Box::new(site) as _)), NO_STREAM.into());
        let (told, is_stream_short_lived, has_reported, is_in_graph, has_keeper) = Default::default();
        let hold = Arc::new(FailureHold {
            site,
            gpu,
            release,
            owner,
            told,
            stream,
            is_stream_short_lived,
            has_reported,
            is_in_graph,
            has_keeper,
        });
        let watched = hold.clone();
        let _tick = (owner != Owner::Producer).then(|| Tick::start(move || watched.look())).transpose()?;
        let mut all = lock(HOLDS.get());
        all.retain(|hold| hold.strong_count() > 0);
        all.push(Arc::downgrade(&hold));
        Ok(Self(ParentOnly::new(Started { hold, _tick })))
    }
}

impl std::ops::Deref for Holding {
    type Target = Arc<FailureHold>;

    #[inline]
    fn deref(&self) -> &Arc<FailureHold> {
        &self.0.hold
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        // First, since a `catch_up` that has the lock may be waiting for room on the held stream.
        FailureHold::free_told(std::slice::from_ref(&self.hold));
        let site = self.hold.site.write().unwrap_or_else(PoisonError::into_inner).take();
        site.inspect(|site| site.words().told.store(u64::MAX, Relaxed));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;
    use crate::wait;

    const STREAM: StreamHandle = StreamHandle(std::ptr::null_mut());

    impl HoldSite for Arc<HoldWords> {
        fn words(&self) -> &HoldWords {
            self
        }

        fn cause(&self) -> Option<Error> {
            Some(Error::corrupt("r", "it is a test"))
        }

        fn has_spoiled(&self) -> bool {
            false
        }
    }

    /// What the kernel does before it waits. Says whether it would.
    fn fail(words: &HoldWords, mark: u32) -> bool {
        let told = if mark == REPLAYED { words.caught_up.load(Relaxed) } else { u64::from(mark) - 1 };
        words.held.store((told + 1) << 32, Relaxed);
        words.told.load(Relaxed) == told
    }

    #[test]
    fn telling_frees_the_calls_before_it_and_a_drop_frees_all() {
        let words = Arc::<HoldWords>::default();
        let holding = Holding::start(words.clone(), None, Release::ByError, Owner::Consumer(Id::new())).unwrap();
        let (before, replayed) = (holding.mark(STREAM, false), holding.mark(STREAM, true));
        assert!(!holding.is_stalled() && fail(&words, before) && holding.is_stalled());
        assert!(!holding.ends_wait() && !holding.is_stalled());
        assert!(!fail(&words, before) && !fail(&words, replayed) && !holding.is_stalled());
        let after = holding.mark(STREAM, false);
        assert!(fail(&words, after) && holding.is_stalled());
        drop(holding);
        assert!(!fail(&words, after) && !fail(&words, after + 1));
    }

    #[test]
    fn a_binding_is_asked_while_a_stream_is_held_and_alone_frees_it() {
        static ASKED: AtomicU64 = AtomicU64::new(0);
        struct Counting;
        impl Notifier for Counting {
            fn tell(&mut self, _: &Error, _: bool) -> bool {
                ASKED.fetch_add(1, Relaxed);
                true
            }
        }
        let words = Arc::<HoldWords>::default();
        let holding =
            Holding::start(words.clone(), None, Release::ByBinding(|| Box::new(Counting)), Owner::Consumer(Id::new()))
                .unwrap();
        assert!(fail(&words, holding.mark(STREAM, false)));
        holding.note_error();
        assert!(holding.ends_wait() && holding.is_stalled());
        let asked_twice = || Ok((ASKED.load(Relaxed) > 1).then_some(()));
        assert!(wait::poll_until(Duration::from_secs(20), asked_twice).unwrap().is_some());
    }
}
