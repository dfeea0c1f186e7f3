mod accept_queue;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use accept_queue::{AcceptQueue, NoCallers, WakeFd};

use super::WaitSet;
use super::channel::check_spec;
use crate::os::Fd;
use crate::os::fork::ParentOnly;
use crate::readiness::Obstacle;
use crate::rendezvous::{Acceptor, Claim, HandshakeMessage, Name, Refusal, Shared, Watch};
use crate::{Channel, Error, Gpu, Readiness, Result, RingSpec, limits};

/// Polls of the last client served for each poll of another, while that client may still be busy.
/// The `scaling` benchmark set it: idle clients then cost a busy one next to nothing.
const HOT_POLLS: u32 = 8;
const HOT_ROUNDS: u32 = 8;

/// What [`Listener::wait`] found.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A new client, with a number that is never used again. The listener waits on it until the
    /// channel's consumer is dropped. That consumer may be handed to streams; of one that is handed to
    /// kernels, only the client's leaving is reported.
    Joined(u64, Channel),
    /// This client's next receive has something to find: the start of a message, or the error that
    /// says it has left. The event repeats until that is dealt with.
    Ready(u64),
}

/// A name that outlives its clients and gives each a fresh [`Channel`].
///
/// ```no_run
/// # use std::{collections::HashMap, time::Duration};
/// # use warpring::{Event, Listener, RingSpec};
/// let (mut clients, timeout) = (HashMap::new(), Duration::from_secs(1));
/// let mut listener = Listener::bind("echo", RingSpec::new())?;
/// loop {
///     match listener.wait(Duration::MAX) {
///         Ok(Event::Joined(id, channel)) => _ = clients.insert(id, channel),
///         Ok(Event::Ready(id)) => {
///             let client = clients.get_mut(&id).unwrap();
///             if client.recv(timeout).and_then(|request| client.send(&request, timeout)).is_err() {
///                 clients.remove(&id);
///             }
///         }
///         Ok(_) => {}
///         Err(error) => eprintln!("a client was turned away: {error}"),
///     }
/// }
/// # Ok::<(), warpring::Error>(())
/// ```
pub struct Listener {
    admission: Admission,
    waited_on: WaitSet,
    /// Handed out by `accept`. They count towards the limit.
    accepted: WaitSet,
}

/// What turns a caller into a client.
struct Admission {
    name: String,
    spec: RingSpec,
    pending: ParentOnly<Watch<AcceptQueue>>,
    wake_fd: Arc<WakeFd>,
}

impl Listener {
    /// Takes `name`. `spec` describes each ring on which this side will receive.
    pub fn bind(name: &str, spec: RingSpec) -> Result<Self> {
        check_spec(&spec)?;
        spec.gpu.map(Gpu::new).transpose()?;
        let claim = Claim::take(Name::resolve(name)?)?;
        let (has_callers, readiness) = Default::default();
        let wake_fd = Arc::new(WakeFd { event: Fd::new_event()?, has_callers, readiness });
        let pending = Watch::start(|token| {
            Ok(AcceptQueue {
                acceptor: Acceptor::open(token, claim, spec.any_user)?,
                queue: VecDeque::new(),
                wake_fd: wake_fd.clone(),
            })
        })?;
        let (waited_on, accepted) = Default::default();
        let admission = Admission { name: name.into(), spec, pending: ParentOnly::new(pending), wake_fd };
        Ok(Self { admission, waited_on, accepted })
    }

    /// Waits for the next client. [`wait`](Self::wait) does not watch a channel from here, so it
    /// suits a thread for each client.
    pub fn accept(&mut self, timeout: Duration) -> Result<Channel> {
        self.admission.refuse_forked()?;
        let Self { admission, waited_on, accepted } = self;
        // A set with no members wakes only for a caller.
        let admitted =
            WaitSet::default().wait(&admission.wake_fd.event, timeout, |_| admission.admit([waited_on, accepted]))?;
        let (channel, inbound) = admitted.ok_or_else(|| admission.timed_out(timeout, "waiting for a client"))?;
        self.accepted.add(&inbound);
        Ok(channel)
    }

    /// The descriptor that goes with [`is_ready`](Self::is_ready). Each client's consumer has its own.
    pub fn readiness(&mut self) -> Result<Readiness> {
        self.admission.refuse_forked()?;
        Readiness::get_or_new(&self.admission.wake_fd.readiness)
    }

    /// Whether a client waits to be accepted. It may still leave first, and then `accept` times out.
    pub fn is_ready(&mut self) -> Result<bool> {
        self.admission.refuse_forked()?;
        let obstacle = NoCallers(self.admission.wake_fd.clone());
        Readiness::show(self.admission.wake_fd.readiness.get(), Ok((!obstacle.is_gone()).then_some(obstacle)))
    }

    /// Waits for a new client, or for news from any that it has announced. Clients are served in
    /// turn, so a busy one starves nobody.
    ///
    /// If there is no memory or descriptor for a new client's ring, that client is refused and the
    /// error returned. The listener and its other clients go on.
    pub fn wait(&mut self, timeout: Duration) -> Result<Event> {
        self.admission.refuse_forked()?;
        if !self.admission.wake_fd.has_callers.load(Relaxed) {
            let clients = &mut self.waited_on;
            for _ in 0..HOT_ROUNDS {
                if let Some(id) = clients.poll_next().or_else(|| (0..HOT_POLLS).find_map(|_| clients.poll_hot())) {
                    return Ok(Event::Ready(id));
                }
            }
        }
        self.wait_patiently(timeout)
    }

    #[cold]
    fn wait_patiently(&mut self, timeout: Duration) -> Result<Event> {
        let Self { admission, waited_on, accepted } = self;
        waited_on.forget_dropped();
        let found = waited_on.wait(&admission.wake_fd.event, timeout, |clients| {
            Ok(match admission.admit([clients, accepted])? {
                Some((channel, inbound)) => Some(Event::Joined(clients.add(&inbound), channel)),
                None => clients.poll_all().map(Event::Ready),
            })
        });
        found?.ok_or_else(|| admission.timed_out(timeout, "waiting for a client or a message"))
    }
}

impl Channel {
    /// Waits under `name` for one peer to [`open`](Self::open) it. A [`Listener`] serves many.
    pub fn create(name: &str, spec: RingSpec, timeout: Duration) -> Result<Self> {
        Listener::bind(name, spec)?.accept(timeout)
    }
}

impl Admission {
    /// The next queued client's channel. `served` are the clients that count towards the limit.
    fn admit(&self, mut served: [&mut WaitSet; 2]) -> Result<Option<(Channel, Shared)>> {
        let next = |pending: &mut AcceptQueue| {
            let next = pending.queue.pop_front();
            pending.wake_fd.has_callers.store(!pending.queue.is_empty(), SeqCst);
            next.map(|(caller, offer)| (caller.into_inner(), offer))
        };
        while self.wake_fd.has_callers.load(SeqCst)
            && let Some((socket, offer)) = self.pending.with(next).flatten()
        {
            served.iter_mut().for_each(|clients| clients.forget_dropped());
            if served.iter().map(|clients| clients.len() as u64).sum::<u64>() >= limits::CLIENTS.most {
                _ = HandshakeMessage::Refused(Refusal::ClientsFull).send(&socket);
            } else if let Some(admitted) = Channel::answer(&self.name, &self.spec, socket, &offer, &self.wake_fd.event)?
            {
                return Ok(Some(admitted));
            }
        }
        Ok(None)
    }

    #[inline]
    fn refuse_forked(&self) -> Result<()> {
        if self.pending.is_inherited() { Err(Error::Forked) } else { Ok(()) }
    }

    fn timed_out(&self, timeout: Duration, detail: &str) -> Error {
        Error::timed_out(&self.name, timeout, detail)
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.wake_fd.readiness.get().filter(|_| !self.pending.is_inherited()).inspect(|readiness| readiness.raise());
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener at `{}`", self.admission.name)
    }
}
