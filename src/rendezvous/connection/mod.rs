//! One socket to one peer, which carries any number of regions and rings.
//!
//! Each is sent under a *purpose*, a number on which the two sides agree. Offers with one purpose are
//! taken in the order in which they were sent. An offer holds its descriptors only until it is mapped.

mod endpoint;
mod listener;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
pub(crate) use endpoint::ConnectionEvent;
use endpoint::Endpoint;
pub(crate) use listener::ConnectionListener;

use super::attachment::Link;
use super::{Attachment, Connector, HandshakeMessage, Shared, Watch};
use crate::layout::End;
use crate::memory::{ImportCache, Offer, Region, RegionOffer, RingMemory};
use crate::os::fork::ParentOnly;
use crate::os::{Bell, Fd};
use crate::protocol::report_hang_up;
use crate::{Error, Result, RingSpec, limits, wait};

/// It hangs up when it and every ring on it have been dropped. Any thread may use it.
pub(crate) struct Connection {
    /// For errors, and the name of each ring on it.
    name: String,
    endpoint: ParentOnly<Watch<Endpoint>>,
    events: Arc<Bell>,
    imports: Arc<ImportCache>,
}

impl Connection {
    /// Waits for a `ConnectionListener` at `name`. Each side gives the other a number, its greeting.
    /// An error from `check` ends the wait.
    pub fn connect(
        name: &str,
        greeting: u64,
        timeout: Duration,
        check: impl Fn() -> Result<()>,
    ) -> Result<(Arc<Self>, u64)> {
        let mut connector = Connector::new(name, timeout)?;
        loop {
            let socket = connector.connect_while(&check)?;
            match connector.ask(&socket, HandshakeMessage::Greeting(greeting))? {
                Some(HandshakeMessage::Greeting(theirs)) => return Ok((Self::over(name, socket)?, theirs)),
                Some(_) => return Err(connector.out_of_turn()),
                None => {}
            }
        }
    }

    fn over(name: &str, socket: Fd) -> Result<Arc<Self>> {
        let (events, imports): (Arc<Bell>, Arc<ImportCache>) = Default::default();
        let endpoint =
            Watch::start(|token| Ok(Endpoint::new(name, token.watch_edges(socket)?, events.clone(), imports.clone())))?;
        Ok(Arc::new(Self { name: name.into(), endpoint: ParentOnly::new(endpoint), events, imports }))
    }

    /// Offers the first `bytes` of a region. It never waits, and a peer that has hung up is no error.
    pub fn send_region(&self, purpose: u64, offer: &RegionOffer, bytes: usize) -> Result<()> {
        self.send(HandshakeMessage::Region { purpose, origin: offer.origin, bytes: bytes as u64, file: &offer.file })
    }

    /// Takes up the peer's region, and gives its length. The outcomes are those of `open_ring`.
    pub fn recv_region(&self, purpose: u64, timeout: Duration) -> Result<Option<(Region, usize)>> {
        match self.take(purpose, timeout)? {
            Some(HandshakeMessage::Region { origin, bytes, file, .. })
                if (1..=limits::RING_BYTES.most).contains(&bytes) =>
            {
                Ok(Some((Region::import(&self.name, &origin, &file, bytes as usize)?, bytes as usize)))
            }
            Some(_) => Err(Error::corrupt(&self.name, "something else where a region was due")),
            None => Ok(None),
        }
    }

    /// Offers a file in host memory, with a number. It never waits.
    pub fn send_file(&self, purpose: u64, file: &Fd, number: usize) -> Result<()> {
        self.send(HandshakeMessage::Region { purpose, origin: Zeroable::zeroed(), bytes: number as u64, file })
    }

    /// `None` if it has not come yet.
    pub fn recv_file(&self, purpose: u64) -> Result<Option<(Fd, usize)>> {
        match self.take(purpose, Duration::ZERO)? {
            Some(HandshakeMessage::Region { bytes, file, .. }) => Ok(Some((file, bytes as usize))),
            Some(_) => Err(Error::corrupt(&self.name, "something else where a file was due")),
            None => Ok(None),
        }
    }

    /// Makes a ring, takes `end` of it and offers the other. It never waits, and the peer can still open
    /// the ring after this process has exited.
    pub fn create_ring(self: &Arc<Self>, purpose: u64, spec: &RingSpec, end: End) -> Result<Shared> {
        if spec.broadcast {
            return Err(Error::invalid("a ring between two peers cannot be a broadcast"));
        }
        let (memory, offer) = RingMemory::create(&self.name, spec)?;
        self.offer_ring(purpose, memory, &offer, end)
    }

    /// The same for a ring that has been made under this connection's name.
    pub fn offer_ring(self: &Arc<Self>, purpose: u64, memory: RingMemory, offer: &Offer, end: End) -> Result<Shared> {
        let attachment = self.attach(memory, end)?;
        self.send(HandshakeMessage::Ring { purpose, offer }).map(|()| attachment)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Takes `end` of the peer's ring, or gives `None` if none has come within `timeout`, which may be zero.
    /// The error is `PeerDied` once the peer has hung up and left no such offer.
    pub fn open_ring(self: &Arc<Self>, purpose: u64, end: End, timeout: Duration) -> Result<Option<Shared>> {
        match self.take(purpose, timeout)? {
            Some(HandshakeMessage::Ring { offer, .. }) if offer.description.broadcast == 0 => {
                self.attach(RingMemory::import(&self.name, &offer)?, end).map(Some)
            }
            Some(_) => Err(Error::corrupt(&self.name, "something else where a ring was due")),
            None => Ok(None),
        }
    }

    /// Drops the offers that have come so far for such purposes.
    pub fn discard_offers(&self, is_unwanted: impl Fn(u64) -> bool) {
        _ = self.with_endpoint(|endpoint| Ok(endpoint.take_all(is_unwanted)));
    }

    /// It asks the socket, so it does not lag with the monitor. Subscribers have been told by the time it says so.
    pub fn has_hung_up(&self) -> bool {
        self.with_endpoint(|endpoint| {
            endpoint.read_socket();
            Ok(endpoint.has_hung_up())
        })
        .unwrap_or(true)
    }

    /// Calls `tell` for every event until the result is dropped: at once for offers that are waiting and for
    /// a hang-up that has happened. Earlier subscribers hear first.
    ///
    /// `tell` runs under the connection's lock, usually on the monitor's thread. So it must not block, call
    /// CUDA, or use or own a connection.
    pub fn subscribe(self: &Arc<Self>, tell: impl Fn(ConnectionEvent) + Send + 'static) -> Result<Subscription> {
        let id = self.with_endpoint(|endpoint| Ok(endpoint.subscribe(Box::new(tell))))?;
        Ok(Subscription { connection: self.clone(), id })
    }

    fn attach(self: &Arc<Self>, mut memory: RingMemory, end: End) -> Result<Shared> {
        memory.imports = self.imports.clone();
        let memory = Arc::new(memory);
        let watched = memory.clone();
        let subscription = self.subscribe(move |event| {
            if event == ConnectionEvent::HungUp {
                report_hang_up(&*watched, end);
            }
        })?;
        Ok(Attachment::new(memory, end, Link::Connection(Some(subscription).into())))
    }

    pub(super) fn send(&self, message: HandshakeMessage<&Offer, &Fd>) -> Result<()> {
        self.with_endpoint(|endpoint| endpoint.send(message))
    }

    fn take(&self, purpose: u64, timeout: Duration) -> Result<Option<HandshakeMessage>> {
        wait::until(&mut self.events.sleeper(), timeout, |_| self.with_endpoint(|endpoint| endpoint.take(purpose)))
    }

    fn with_endpoint<T>(&self, action: impl FnOnce(&mut Endpoint) -> Result<T>) -> Result<T> {
        if self.endpoint.is_inherited() {
            return Err(Error::Forked);
        }
        self.endpoint.with(action).expect("the watch stops only when it is dropped")
    }
}

/// Keeps its connection open.
pub(crate) struct Subscription {
    pub(super) connection: Arc<Connection>,
    id: u64,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // What the subscriber owns goes outside the lock, since that may free GPU memory.
        drop(self.connection.with_endpoint(|endpoint| Ok(endpoint.unsubscribe(self.id))));
    }
}
