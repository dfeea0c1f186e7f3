//! A kernel that has failed holds its stream until the program has been told, so that nothing uses its output.
//! cuda/kernels/common/hold.cuh is the GPU's half.

mod deadline;
mod downstream;

use std::mem::{discriminant, offset_of};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
use std::time::Duration;

pub(crate) use downstream::spoils;

use super::RawStream;
use super::sealed::Stream;
use super::tick::Tick;
use crate::cuda::{StreamHandle, call};
use crate::layout::HoldWords;
use crate::os::fork::{ParentOnly, PerProcess};
use crate::os::lock;
use crate::{Error, Gpu, Result};

/// A call's timeout can be far shorter than a program takes to make its next call.
const LEAST_PATIENCE: Duration = Duration::from_secs(10);
/// `REPLAYED` in the kernel.
const REPLAYED: u32 = u32::MAX;

static HOLDS: PerProcess<Mutex<Vec<Weak<Hold>>>> = PerProcess::new();

/// An end or a group. The monitor asks it, so it may only read host memory.
pub(crate) trait HoldSite: Send + Sync + 'static {
    fn words(&self) -> &HoldWords;

    /// Why it has failed, or is bound to.
    fn cause(&self) -> Option<Error>;

    fn has_failed(&self) -> bool {
        self.cause().is_some()
    }
}

/// Who lets a held stream go.
#[derive(Clone, Copy)]
pub enum Release {
    /// Any call that returns the error.
    ByError,
    /// A language that can also raise the error in a thread that makes no call. This makes its `Teller`.
    ByBinding(fn() -> Box<dyn Teller>),
}

/// Lives for as long as one stream is held, and is asked again and again.
pub trait Teller {
    /// Tells the program and frees the stream, if it must and can. Failing when `is_overdue` ends the process.
    fn tell(&mut self, cause: &Error, is_overdue: bool) -> bool;
}

/// The state of one end's or group's holds.
pub struct Hold {
    /// `None` once its owner has gone.
    site: RwLock<Option<Box<dyn HoldSite>>>,
    /// And where that GPU finds the words.
    gpu: Option<(Gpu, u64)>,
    release: Release,
    /// Otherwise it is a consumer's.
    pub is_of_group: bool,
    /// A copy of the word that takes no lock. It may lag, which lets through only a call that races the telling.
    told: AtomicU32,
    is_in_graph: AtomicBool,
    has_keeper: AtomicBool,
}

/// A kernel that waits.
struct Stall {
    cause: Error,
    told: u64,
    patience: Duration,
}

impl Hold {
    /// Every one of this process.
    pub fn all() -> Vec<Arc<Self>> {
        lock(HOLDS.get()).iter().filter_map(Weak::upgrade).collect()
    }

    fn with_site<T>(&self, action: impl FnOnce(&dyn HoldSite) -> Option<T>) -> Option<T> {
        action(self.site.read().unwrap_or_else(PoisonError::into_inner).as_deref()?)
    }

    /// What a launch gives the kernel's `hold_stream`.
    #[inline]
    pub(crate) fn mark(&self, is_capturing: bool) -> u32 {
        if is_capturing {
            self.is_in_graph.store(true, Relaxed);
            return REPLAYED;
        }
        self.told.load(Relaxed).wrapping_add(1)
    }

    fn cause(&self) -> Option<Error> {
        self.with_site(|site| site.cause())
    }

    /// Whether `error` is of the same kind as this one's failure, and if so the names in both.
    pub fn compare(&self, error: &Error) -> Option<(String, String)> {
        let cause = self.cause().filter(|cause| discriminant(cause) == discriminant(error))?;
        Some((cause.subject()?.into(), error.subject()?.into()))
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

    /// Whether it has ever been freed.
    pub fn was_told(&self) -> bool {
        self.told.load(Relaxed) != 0
    }

    /// Lets every call go that has been launched, and every replay until `catch_up`.
    pub fn free(&self) {
        if let Some(before) = self.with_site(|site| Some(site.words().told.fetch_add(1, Relaxed))) {
            self.told.fetch_max(before as u32 + 1, Relaxed);
        }
    }

    /// The GPU on which a graph may replay its calls.
    pub fn replayed_on(&self) -> Option<Gpu> {
        self.gpu.filter(|_| self.is_in_graph.load(Relaxed)).map(|(gpu, _)| gpu)
    }

    /// Replays that follow `stream`'s work so far hold it again, since their program goes on as if all were well.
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

    /// Its owner is returning the error.
    pub(crate) fn note_error(&self) {
        if matches!(self.release, Release::ByError) {
            self.free();
        }
    }

    /// Whether a wait for the stream must end now. The waiter then returns the error, whatever this says.
    pub(crate) fn ends_wait(&self) -> bool {
        let is_stalled = self.is_stalled();
        if is_stalled {
            self.note_error();
        }
        is_stalled && matches!(self.release, Release::ByBinding(_))
    }
}

/// Its owner's calls hold their stream when they fail. Dropping it lets all of them go.
pub struct Holding(ParentOnly<Started>);

struct Started {
    hold: Arc<Hold>,
    _tick: Tick,
}

impl Holding {
    pub(crate) fn start(
        site: impl HoldSite,
        gpu: Option<(Gpu, u64)>,
        release: Release,
        is_of_group: bool,
    ) -> Result<Self> {
        let (site, (told, is_in_graph, has_keeper)) = (RwLock::new(Some(Box::new(site) as _)), Default::default());
        let hold = Arc::new(Hold { site, gpu, release, is_of_group, told, is_in_graph, has_keeper });
        let watched = hold.clone();
        let _tick = Tick::start(move || watched.look())?;
        let mut all = lock(HOLDS.get());
        all.retain(|hold| hold.strong_count() > 0);
        all.push(Arc::downgrade(&hold));
        Ok(Self(ParentOnly::new(Started { hold, _tick })))
    }

    pub(crate) fn shared(&self) -> Arc<Hold> {
        self.0.hold.clone()
    }
}

impl std::ops::Deref for Holding {
    type Target = Hold;

    #[inline]
    fn deref(&self) -> &Hold {
        &self.0.hold
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        // First, since a `catch_up` that has the lock may be waiting for room on the held stream.
        self.hold.free();
        let site = self.hold.site.write().unwrap_or_else(PoisonError::into_inner).take();
        site.inspect(|site| site.words().told.store(u64::MAX, Relaxed));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;
    use crate::wait;

    impl HoldSite for Arc<HoldWords> {
        fn words(&self) -> &HoldWords {
            self
        }

        fn cause(&self) -> Option<Error> {
            Some(Error::corrupt("r", "it is a test"))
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
        let holding = Holding::start(words.clone(), None, Release::ByError, false).unwrap();
        let (before, replayed) = (holding.mark(false), holding.mark(true));
        assert!(!holding.is_stalled() && fail(&words, before) && holding.is_stalled());
        assert!(!holding.ends_wait() && !holding.is_stalled());
        assert!(!fail(&words, before) && !fail(&words, replayed) && !holding.is_stalled());
        let after = holding.mark(false);
        assert!(fail(&words, after) && holding.is_stalled());
        drop(holding);
        assert!(!fail(&words, after) && !fail(&words, after + 1));
    }

    #[test]
    fn a_binding_is_asked_while_a_stream_is_held_and_alone_frees_it() {
        static ASKED: AtomicU64 = AtomicU64::new(0);
        struct Counting;
        impl Teller for Counting {
            fn tell(&mut self, _: &Error, _: bool) -> bool {
                ASKED.fetch_add(1, Relaxed);
                true
            }
        }
        let words = Arc::<HoldWords>::default();
        let holding = Holding::start(words.clone(), None, Release::ByBinding(|| Box::new(Counting)), false).unwrap();
        assert!(fail(&words, holding.mark(false)));
        holding.note_error();
        assert!(holding.ends_wait() && holding.is_stalled());
        let asked_twice = || Ok((ASKED.load(Relaxed) > 1).then_some(()));
        assert!(wait::poll_until(Duration::from_secs(20), asked_twice).unwrap().is_some());
    }
}
