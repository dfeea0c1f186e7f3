mod clients;
mod desk;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

pub(crate) use clients::Clients;
use desk::{Desk, Summons};

use crate::channel::check_spec;
use crate::meet::{Claim, Door, Name, Note, Refusal, Shared, Watch};
use crate::memory::back_off;
use crate::os::Fd;
use crate::os::fork::ParentOnly;
use crate::{Channel, Error, Gpu, Result, RingSpec, limits};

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
    name: String,
    spec: RingSpec,
    desk: ParentOnly<Watch<Desk>>,
    summons: Arc<Summons>,
    waited_on: Clients,
    /// Handed out by `accept`. They count towards the limit.
    accepted: Clients,
}

impl Listener {
    /// Takes `name`. `spec` describes each ring on which this side will receive.
    pub fn bind(name: &str, spec: RingSpec) -> Result<Self> {
        check_spec(&spec)?;
        spec.gpu.map(Gpu::new).transpose()?;
        let claim = Claim::take(Name::resolve(name)?)?;
        let summons = Arc::new(Summons { event: Fd::new_event()?, has_callers: AtomicBool::new(false) });
        let desk = Watch::start(|token| {
            Ok(Desk {
                door: Door::open(token, claim, spec.any_user)?,
                queue: VecDeque::new(),
                summons: summons.clone(),
            })
        })?;
        let (waited_on, accepted) = Default::default();
        Ok(Self { name: name.into(), spec, desk: ParentOnly::new(desk), summons, waited_on, accepted })
    }

    /// Waits for the next client. [`wait`](Self::wait) does not watch a channel from here, so it
    /// suits a thread for each client.
    pub fn accept(&mut self, timeout: Duration) -> Result<Channel> {
        self.refuse_forked()?;
        let started = Instant::now();
        loop {
            if let Some((channel, inbound)) = self.admit()? {
                self.accepted.add(&inbound);
                return Ok(channel);
            }
            match timeout.checked_sub(started.elapsed()) {
                Some(left) => self.sleep(left)?,
                None => return Err(self.timed_out(timeout, "waiting for a client")),
            }
        }
    }

    /// Waits for a new client, or for news from any that it has announced. Clients are served in
    /// turn, so a busy one starves nobody.
    ///
    /// If there is no memory or descriptor for a new client's ring, that client is refused and the
    /// error returned. The listener and its other clients go on.
    pub fn wait(&mut self, timeout: Duration) -> Result<Event> {
        self.refuse_forked()?;
        if let Some(joined) = self.announce()? {
            return Ok(joined);
        }
        let clients = &mut self.waited_on;
        for _ in 0..HOT_ROUNDS {
            if let Some(id) = clients.poll_next().or_else(|| (0..HOT_POLLS).find_map(|_| clients.poll_hot())) {
                return Ok(Event::Ready(id));
            }
        }
        self.wait_patiently(timeout)
    }

    #[cold]
    fn wait_patiently(&mut self, timeout: Duration) -> Result<Event> {
        let started = Instant::now();
        self.waited_on.forget_dropped();
        let mut will_wake = true;
        loop {
            let waited = started.elapsed();
            let mut nap = back_off(waited, will_wake);
            if nap.is_some() {
                will_wake = self.waited_on.arm();
                nap = back_off(waited, will_wake);
            }
            if let Some(joined) = self.announce()? {
                return Ok(joined);
            }
            let polling = Instant::now();
            if let Some(id) = self.waited_on.poll_all() {
                return Ok(Event::Ready(id));
            }
            match (timeout.checked_sub(waited), nap) {
                (None, _) => return Err(self.timed_out(timeout, "waiting for a client or a message")),
                // Many GPU rings take long to poll, and an idle listener must stay cheap all the same.
                (Some(left), Some(nap)) => self.sleep(nap.max((polling.elapsed() * 200).min(waited / 8)).min(left))?,
                (Some(_), None) => {}
            }
        }
    }

    #[inline]
    fn announce(&mut self) -> Result<Option<Event>> {
        if !self.summons.has_callers.load(Relaxed) {
            return Ok(None);
        }
        Ok(self.admit()?.map(|(channel, inbound)| Event::Joined(self.waited_on.add(&inbound), channel)))
    }

    fn admit(&mut self) -> Result<Option<(Channel, Shared)>> {
        let next = |desk: &mut Desk| {
            let next = desk.queue.pop_front();
            desk.summons.has_callers.store(!desk.queue.is_empty(), SeqCst);
            next.map(|(caller, offer)| (caller.into_inner(), offer))
        };
        while let Some((socket, offer)) = self.desk.with(next).flatten() {
            self.waited_on.forget_dropped();
            self.accepted.forget_dropped();
            if (self.waited_on.len() + self.accepted.len()) as u64 >= limits::CLIENTS.most {
                _ = Note::Refused(Refusal::ClientsFull).send(&socket);
            } else if let Some(admitted) = Channel::answer(&self.name, &self.spec, socket, &offer, &self.summons.event)?
            {
                return Ok(Some(admitted));
            }
        }
        Ok(None)
    }

    fn sleep(&self, limit: Duration) -> Result<()> {
        self.summons.event.take_event(limit)
    }

    #[inline]
    fn refuse_forked(&self) -> Result<()> {
        if self.desk.is_inherited() { Err(Error::Forked) } else { Ok(()) }
    }

    fn timed_out(&self, timeout: Duration, detail: &str) -> Error {
        Error::TimedOut { ring: self.name.clone(), timeout, detail: detail.into() }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener at `{}`", self.name)
    }
}
