//! This side of a connection: the socket, the offers that nobody has taken yet, and who wants to hear of them.

use std::os::fd::RawFd;
use std::sync::Arc;

use crate::error::{Id, Title};
use crate::memory::{ImportCache, Offer};
use crate::os::{Bell, Fd, socket};
use crate::rendezvous::{HandshakeMessage, Received, Watched, Watcher, lending};
use crate::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConnectionEvent {
    /// An offer can be taken.
    Arrived {
        purpose: u64,
    },
    /// The next offer cannot be read, and an attempt to take it says why.
    Unreadable,
    HungUp,
}

type Subscriber = Box<dyn Fn(ConnectionEvent) + Send>;

pub(super) struct Endpoint {
    name: String,
    /// `None` once it has hung up and been read to the end.
    socket: Option<Watched>,
    has_hung_up: bool,
    /// With their purposes, oldest first.
    offers: Vec<(u64, HandshakeMessage)>,
    /// Why the next message is still in the socket. Each read tries again, so a shortage of descriptors
    /// loses nothing.
    obstacle: Option<Error>,
    subscribers: Vec<(u64, Subscriber)>,
    next_id: u64,
    events: Arc<Bell>,
    imports: Arc<ImportCache>,
}

impl Endpoint {
    pub fn new(name: &str, socket: Watched, events: Arc<Bell>, imports: Arc<ImportCache>) -> Self {
        let (offers, subscribers) = Default::default();
        let (name, socket) = (name.into(), Some(socket));
        Self { name, socket, has_hung_up: false, offers, obstacle: None, subscribers, next_id: 0, events, imports }
    }

    pub fn has_hung_up(&self) -> bool {
        self.has_hung_up
    }

    pub fn send(&self, message: HandshakeMessage<&Offer, &Fd>) -> Result<()> {
        self.socket.iter().try_for_each(|socket| lending::send(&self.name, socket, &message))
    }

    pub fn take(&mut self, purpose: u64) -> Result<Option<HandshakeMessage>> {
        self.read_socket();
        match (self.offers.iter().position(|(offered, _)| *offered == purpose), &self.obstacle) {
            (Some(index), _) => Ok(Some(self.offers.remove(index).1)),
            (None, Some(obstacle)) => Err(obstacle.clone()),
            (None, None) if self.has_hung_up => Err(Error::PeerDied {
                ring: self.name.clone(),
                peer: "the peer".into(),
                how: "hung up",
                rank: None,
                id: Id::NONE,
                title: Title::RING,
            }),
            (None, None) => Ok(None),
        }
    }

    pub fn take_all(&mut self, is_meant: impl Fn(u64) -> bool) -> Vec<HandshakeMessage> {
        self.read_socket();
        self.offers.extract_if(.., |(purpose, _)| is_meant(*purpose)).map(|(_, offer)| offer).collect()
    }

    pub fn subscribe(&mut self, tell: Subscriber) -> u64 {
        self.offers.iter().for_each(|&(purpose, _)| tell(ConnectionEvent::Arrived { purpose }));
        if self.obstacle.is_some() {
            tell(ConnectionEvent::Unreadable);
        }
        if self.has_hung_up {
            tell(ConnectionEvent::HungUp);
        }
        self.next_id += 1;
        self.subscribers.push((self.next_id, tell));
        self.next_id
    }

    pub fn unsubscribe(&mut self, id: u64) -> Option<Subscriber> {
        let index = self.subscribers.iter().position(|(subscribed, _)| *subscribed == id)?;
        Some(self.subscribers.remove(index).1)
    }

    /// Reads all that it can, and tells the subscribers.
    pub fn read_socket(&mut self) {
        let Some(socket) = self.socket.take() else { return };
        let was_obstructed = self.obstacle.take().is_some();
        let is_at_end = self.read_offers(&socket).unwrap_or_else(|obstacle| {
            self.imports.note_loss(obstacle.clone());
            self.obstacle = Some(obstacle);
            false
        });
        if self.obstacle.is_some() && !was_obstructed {
            self.announce(ConnectionEvent::Unreadable);
        }
        // A message that cannot be read must not hide a death behind it.
        if !self.has_hung_up && (is_at_end || (self.obstacle.is_some() && socket::is_hung_up(&socket))) {
            self.has_hung_up = true;
            self.announce(ConnectionEvent::HungUp);
        }
        self.socket = (!is_at_end).then_some(socket);
    }

    /// Says whether it came to the hang-up.
    fn read_offers(&mut self, socket: &Fd) -> Result<bool> {
        loop {
            let received = match HandshakeMessage::peek(socket, &self.name)? {
                // Linux can report a hang-up ahead of a message that was sent during the same read.
                Received::HangUp => HandshakeMessage::peek(socket, &self.name)?,
                received => received,
            };
            let message = match received {
                Received::Message(message) => message,
                Received::Nothing => return Ok(false),
                Received::HangUp => return Ok(true),
            };
            let Some(message) = lending::cache(&self.imports, message) else {
                socket::discard(socket);
                continue;
            };
            let (HandshakeMessage::Region { purpose, .. } | HandshakeMessage::Ring { purpose, .. }) = message else {
                return Err(Error::corrupt(&self.name, "a handshake message out of turn"));
            };
            socket::discard(socket);
            self.offers.push((purpose, message));
            self.announce(ConnectionEvent::Arrived { purpose });
        }
    }

    fn announce(&self, event: ConnectionEvent) {
        self.subscribers.iter().for_each(|(_, tell)| tell(event));
        self.events.ring();
    }
}

impl Watcher for Endpoint {
    fn on_event(&mut self, _: RawFd) {
        self.read_socket();
    }
}
