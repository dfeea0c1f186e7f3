//! A putter makes a ring and posts its descriptors into a socket that every holder of the queue has.
//! The kernel keeps them until the getter reads them, so the ring outlives its putter and nobody serves.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt};

use crate::error::During;
use crate::layout::End;
use crate::memory::{Offer, RingMemory};
use crate::os::{Fd, socket};
use crate::queue::{NAME, Queue};
use crate::rendezvous::{HandshakeMessage, HangUp, Received};
use crate::wait::interrupt;
use crate::{Consumer, Error, Producer, Result, RingSpec};

/// The socket's two ends. Unlike the library's other descriptors, they pass to children.
pub struct Mailbox {
    /// Where rings go in.
    pub posting: OwnedFd,
    /// Where they come out.
    pub collecting: OwnedFd,
}

/// A ring that its consumer has not mapped yet.
pub(super) struct Posted {
    pub number: u64,
    offer: Offer,
    link: Fd,
}

impl Posted {
    /// It can be tried again after a failure.
    pub fn attach(&self) -> Result<Consumer> {
        let memory = Arc::new(RingMemory::import(NAME, &self.offer)?);
        HangUp::attach(memory, End::CONSUMER, self.link.duplicate().during("duplicate a descriptor")?)
            .map(Consumer::new)
    }
}

impl Mailbox {
    /// An empty one.
    pub fn create() -> Result<Self> {
        let (posting, collecting) = socket::pair().during("create a socket pair")?;
        // Room for as many uncollected posts as the system allows.
        _ = setsockopt(&posting, sockopt::SndBuf, &(4 << 20));
        let inheritable = |end: Fd| end.as_fd().try_clone_to_owned().during("duplicate a descriptor");
        Ok(Self { posting: inheritable(posting)?, collecting: inheritable(collecting)? })
    }

    /// Makes a ring and leaves its other end for the getter. Returns the ring's number too.
    pub(super) fn post(&self, queue: &Queue, spec: &RingSpec) -> Result<(u64, Producer)> {
        let (memory, offer) = RingMemory::create(NAME, spec)?;
        let (link, their_link) = socket::pair().during("create a socket pair")?;
        let producer = Producer::new(HangUp::attach(Arc::new(memory), End::PRODUCER, link)?);
        let (number, posting) = (queue.file.new_number(), own(&self.posting)?);
        while let Err(errno) = HandshakeMessage::Post(&offer, &their_link, number).send(&posting) {
            if !matches!(errno, Errno::EAGAIN | Errno::ETOOMANYREFS) || queue.getters_have_gone() {
                return Err(Error::os("post a ring to the queue's getter", errno));
            }
            std::thread::sleep(interrupt::allow(Duration::from_millis(5))?);
        }
        Ok((number, producer))
    }

    /// One process at a time may call it. A post stays in the socket until all its descriptors have come out.
    pub(super) fn collect(&self) -> Result<Option<Posted>> {
        let collecting = own(&self.collecting)?;
        match HandshakeMessage::peek(&collecting, NAME)? {
            Received::Message(HandshakeMessage::Post(offer, link, number)) => {
                socket::discard(&collecting);
                Ok(Some(Posted { number, offer, link }))
            }
            Received::Message(_) => Err(Error::corrupt(NAME, "a handshake message out of turn")),
            Received::Nothing | Received::HangUp => Ok(None),
        }
    }
}

fn own(end: &OwnedFd) -> Result<Fd> {
    Fd::open(|| end.try_clone()).during("duplicate a descriptor")
}
