//! A descriptor that tells an event loop when to try a call.
//!
//! Whoever has the news raises it directly if they can. For the rest, one thread of the process polls.

mod poller;

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use crate::Result;
use crate::os::{Fd, futex, lock};

/// A descriptor for `poll`, `epoll` or an async runtime, from the `readiness` of an end, a listener or a queue.
///
/// Ask its owner first, by `is_ready` or `has_room`. If the answer is no, the descriptor stops being readable until
/// it is worth asking again. That holds until the owner's next call. Never read from the descriptor.
///
/// It is also readable when it is new, and once its owner has been dropped. A forked child does not have it.
///
/// ```
/// # use std::time::Duration;
/// # use nix::poll::{PollFd, PollFlags, poll};
/// # use std::os::fd::AsFd;
/// # use warpring::{Consumer, Producer, RingSpec};
/// let mut rx = Consumer::create("readiness", RingSpec::new())?;
/// # let sender = std::thread::spawn(|| Producer::open("readiness", Duration::MAX)?.send(b"hello", Duration::MAX));
/// let readiness = rx.readiness()?;
/// while !rx.is_ready()? {
///     poll(&mut [PollFd::new(readiness.as_fd(), PollFlags::POLLIN)], 1000u16)?;
/// }
/// assert_eq!(&*rx.recv(Duration::ZERO)?, b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Readiness(Arc<Signal>);

struct Signal {
    event: Arc<Fd>,
    /// As far as this process knows: a peer may have raised it since.
    is_lowered: AtomicBool,
    polled: Mutex<poller::Slot>,
}

/// What a call would have to wait for.
pub(crate) trait Obstacle: Send + 'static {
    /// Asks to be woken. The `is_gone` that follows must see any news that came too early for that.
    fn arm(&self) -> Waking;

    /// An error counts too: the owner reports it.
    fn is_gone(&self) -> bool;
}

/// What whoever has the news will do.
#[derive(Clone, Copy)]
pub(crate) enum Waking {
    RaisesEvent,
    /// Unless they die first.
    WakesFutex(futex::Awaited),
    Nothing,
}

impl Readiness {
    pub(crate) fn new() -> Result<Self> {
        let signal = Signal { event: Fd::new_event()?.into(), is_lowered: false.into(), polled: Mutex::default() };
        signal.event.raise_event();
        Ok(Self(signal.into()))
    }

    /// The one in `made`, which the first call puts there.
    pub(crate) fn get_or_new(made: &OnceLock<Self>) -> Result<Self> {
        match made.get() {
            Some(readiness) => Ok(readiness.clone()),
            None => Self::new().map(|new| made.get_or_init(|| new).clone()),
        }
    }

    pub(crate) fn event(&self) -> &Arc<Fd> {
        &self.0.event
    }

    /// Makes it readable, and forgets what it was waiting for.
    pub(crate) fn raise(&self) {
        let mut slot = lock(&self.0.polled);
        slot.watch = None;
        if self.0.is_lowered.swap(false, Relaxed) {
            self.0.event.raise_event();
        }
    }

    /// Makes it unreadable until `obstacle` may be gone.
    pub(crate) fn lower_until(&self, obstacle: impl Obstacle) -> Result<()> {
        // Held throughout, since the threads of a process share a queue.
        let mut slot = lock(&self.0.polled);
        self.0.is_lowered.store(true, Relaxed);
        self.0.event.lower_event();
        let waking = obstacle.arm();
        slot.watch = None;
        match waking {
            _ if obstacle.is_gone() => self.0.event.raise_event(),
            Waking::RaisesEvent => {}
            _ => poller::watch(&self.0, &mut slot, Box::new(obstacle)).inspect_err(|_| self.0.event.raise_event())?,
        }
        Ok(())
    }

    /// Shows the outcome of a look, and says whether the way is clear.
    #[inline]
    pub(crate) fn show(this: Option<&Self>, found: Result<Option<impl Obstacle>>) -> Result<bool> {
        match (this, found) {
            (Some(this), Ok(Some(obstacle))) => this.lower_until(obstacle).map(|()| false),
            (this, found) => {
                this.inspect(|this| this.raise());
                found.map(|obstacle| obstacle.is_none())
            }
        }
    }
}

impl AsFd for Readiness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.event.as_fd()
    }
}

impl AsRawFd for Readiness {
    fn as_raw_fd(&self) -> RawFd {
        self.0.event.raw()
    }
}

impl fmt::Debug for Readiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Readiness at descriptor {}", self.as_raw_fd())
    }
}
