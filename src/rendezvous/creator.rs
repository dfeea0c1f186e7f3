//! The creator's side of a named ring.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;

use super::attachment::Link;
use super::lending::{self, Lent};
use super::monitor::Watched;
use super::{Acceptor, Attachment, Claim, HandshakeMessage, Name, Refusal, Request, Role, Shared, Watch, Watcher};
use crate::layout::End;
use crate::memory::{Offer, RingMemory};
use crate::os::Fd;
use crate::protocol::{report_hang_up, set_seats};
use crate::{Error, Result, RingSpec};

pub(crate) fn create(name: &str, spec: &RingSpec, end: End) -> Result<Shared> {
    if spec.broadcast && !end.is_producer() {
        return Err(Error::invalid("only a producer can create a broadcast ring"));
    }
    let name = Name::resolve(name)?;
    let geometry = spec.geometry()?;
    let claim = Claim::take(name.clone())?;
    let (memory, offer) = RingMemory::create(&name.text, spec)?;
    let memory = Arc::new(memory);
    claim.record_page(&offer.file);
    let vacant =
        if end.is_producer() { (0..geometry.seats()).map(End::in_seat).collect() } else { [End::PRODUCER].into() };
    let watch = Watch::start(|token| {
        let acceptor = Some(Acceptor::open(token, claim, spec.any_user)?);
        let (peers, lent, event) = Default::default();
        Ok(Creator { acceptor, peers, lent, event, offer, memory: memory.clone(), end, vacant })
    })?;
    Ok(Attachment::new(memory, end, Link::Creator(watch)))
}

pub(crate) struct Creator {
    /// `None` once the name is free again.
    pub(super) acceptor: Option<Acceptor>,
    peers: Vec<(End, Watched)>,
    /// What a peer that comes later gets too.
    lent: Vec<Lent>,
    event: Option<Arc<Fd>>,
    offer: Offer,
    memory: Arc<RingMemory>,
    end: End,
    /// Longest free first: a dead process's kernel may still store to its seat for a moment.
    vacant: VecDeque<End>,
}

impl Watcher for Creator {
    fn on_event(&mut self, fd: RawFd) {
        if let Some(index) = self.peers.iter().position(|(_, socket)| socket.raw() == fd) {
            let (peer, socket) = &self.peers[index];
            if lending::read_to_hang_up(socket, &self.memory, [self.end, *peer]) {
                self.unseat(index);
            }
        } else if let Some(request) = self.acceptor.as_mut().and_then(|acceptor| acceptor.on_event(fd)) {
            self.answer(request);
        }
    }
}

impl Creator {
    pub(super) fn lend(&mut self, lent: &Lent) -> Result<()> {
        self.lent.push(lent.clone());
        self.peers.iter().try_for_each(|(_, peer)| lending::send(&self.memory.info.name, peer, &lent.message()))
    }

    pub(super) fn recall(&mut self, id: u64) {
        self.lent.retain(|lent| lent.id != id);
        self.peers.iter().for_each(|(_, peer)| _ = HandshakeMessage::Recall(id).send(peer));
    }

    pub(super) fn send_event(&mut self, event: &Arc<Fd>) {
        self.event = Some(event.clone());
        self.peers.iter().for_each(|(_, peer)| _ = HandshakeMessage::Event(&**event).send(peer));
    }

    /// For a consumer, which has at most one peer.
    pub(super) fn read_socket(&mut self) {
        if let Some(fd) = self.peers.first().map(|(_, peer)| peer.raw()) {
            self.on_event(fd);
        }
    }

    pub(super) fn can_be_reached(&self) -> bool {
        self.acceptor.is_some() || !self.peers.is_empty()
    }

    fn answer(&mut self, Request { caller, message }: Request) {
        let refusal = match message {
            HandshakeMessage::Look(role) | HandshakeMessage::Claim(role)
                if role != Role::Observer && self.vacancy(role).is_none() =>
            {
                match role {
                    Role::Producer => Refusal::HasProducer,
                    _ if self.memory.info.is_broadcast() => Refusal::SeatsFull,
                    _ => Refusal::HasConsumer,
                }
            }
            HandshakeMessage::Look(_) => {
                if let (Ok(()), Some(acceptor)) =
                    (HandshakeMessage::Offer(&self.offer).send(&caller), &mut self.acceptor)
                {
                    acceptor.keep(caller);
                }
                return;
            }
            HandshakeMessage::Claim(role) => return self.vacancy(role).map_or((), |end| self.seat(end, caller)),
            HandshakeMessage::Connect(_) => Refusal::IsRing,
            _ => Refusal::Garbled,
        };
        _ = HandshakeMessage::Refused(refusal).send(&caller);
    }

    fn vacancy(&self, role: Role) -> Option<End> {
        self.vacant
            .front()
            .copied()
            .filter(|end| role == if end.is_producer() { Role::Producer } else { Role::Consumer })
    }

    fn seat(&mut self, end: End, caller: Watched) {
        self.vacant.pop_front();
        self.memory.note_peer(&caller);
        self.peers.push((end, caller));
        if self.memory.info.is_broadcast() {
            self.memory.page(end).reset();
            self.publish_seats();
        }
        // If the caller is gone already, its hang-up comes next.
        let event = self.event.as_deref().map(HandshakeMessage::Event);
        for message in self.lent.iter().map(Lent::message).chain([HandshakeMessage::Granted(end)]).chain(event) {
            _ = self.peers.last().map(|(_, caller)| message.send(caller));
        }
    }

    fn unseat(&mut self, index: usize) {
        let (end, _socket) = self.peers.swap_remove(index);
        self.memory.set_event(end, None);
        if self.memory.info.is_broadcast() {
            self.vacant.push_back(end);
            self.publish_seats();
        } else {
            // The name is free by the time the survivor hears.
            self.acceptor = None;
            report_hang_up(&*self.memory, self.end);
        }
    }

    fn publish_seats(&self) {
        set_seats(&*self.memory, self.peers.iter().fold(0, |seats, (end, _)| seats | 1 << end.seat()));
    }
}
