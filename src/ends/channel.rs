use std::sync::Arc;
use std::time::Duration;

use crate::error::During;
use crate::layout::End;
use crate::memory::{Offer, RingMemory, gain_by_swapping_rows, swap_rows};
use crate::os::{Fd, socket};
use crate::rendezvous::{Connector, HandshakeMessage, HangUp, Refusal, Shared};
use crate::{Consumer, Error, Message, Producer, Result, RingSpec};

/// Two rings between two processes, one each way.
///
/// Each side gives the spec of the ring on which it receives. So the two may differ in size, and a
/// GPU ring sits with its consumer. A link between two GPUs then carries only stores.
#[derive(Debug)]
pub struct Channel {
    producer: Producer,
    consumer: Consumer,
}

impl Channel {
    /// Connects to the listener or channel at `name`, waiting for it to appear and to accept.
    pub fn open(name: &str, spec: RingSpec, timeout: Duration) -> Result<Self> {
        check_spec(&spec)?;
        let mut connector = Connector::new(name, timeout)?;
        loop {
            let socket = connector.connect()?;
            // A fresh ring each time: a server that died in the handshake may have written the last.
            let (inbound, offer) = RingMemory::create(name, &spec)?;
            let (theirs, link, wake_fd, swaps_rows) = match connector.ask(&socket, HandshakeMessage::Connect(&offer))? {
                Some(HandshakeMessage::Accept(theirs, link, wake_fd, swaps_rows)) => {
                    (theirs, link, wake_fd, swaps_rows)
                }
                Some(_) => return Err(connector.out_of_turn()),
                None => continue,
            };
            inbound.note_peer(&socket);
            let outbound = import(name, &theirs)?;
            _ = outbound.wake_fd.set(wake_fd);
            return Self::attach((outbound, link), (inbound, socket), swaps_rows).map(|(channel, _)| channel);
        }
    }

    /// The server's half of the handshake. `None` if the client is gone or its ring is unusable,
    /// which must not harm the server.
    pub(crate) fn answer(
        name: &str,
        spec: &RingSpec,
        socket: Fd,
        theirs: &Offer,
        wake_fd: &Fd,
    ) -> Result<Option<(Self, Shared)>> {
        let refuse = |error: &Error| {
            tracing::warn!("refused a client: {error}");
            _ = HandshakeMessage::Refused(Refusal::SetUpFailed).send(&socket);
        };
        let Ok(outbound) = import(name, theirs).inspect_err(refuse) else { return Ok(None) };
        let (inbound, offer) = RingMemory::create(name, spec).inspect_err(refuse)?;
        inbound.note_peer(&socket);
        let (link, their_link) = socket::pair().during("create a socket pair").inspect_err(refuse)?;
        _ = inbound.wake_fd.set(wake_fd.duplicate().during("duplicate a descriptor").inspect_err(refuse)?);
        let swaps_rows = gain_by_swapping_rows([&outbound, &inbound]);
        if HandshakeMessage::Accept(&offer, &their_link, wake_fd, swaps_rows).send(&socket).is_err() {
            return Ok(None);
        }
        Self::attach((outbound, socket), (inbound, link), swaps_rows).map(Some)
    }

    /// Each ring has its own socket, so that the halves can end apart. Returns the inbound half too.
    fn attach(outbound: (RingMemory, Fd), inbound: (RingMemory, Fd), swaps_rows: bool) -> Result<(Self, Shared)> {
        if swaps_rows {
            swap_rows([&outbound.0, &inbound.0]);
        }
        let outbound = HangUp::attach(Arc::new(outbound.0), End::PRODUCER, outbound.1)?;
        let inbound = HangUp::attach(Arc::new(inbound.0), End::CONSUMER, inbound.1)?;
        Ok((Self { producer: Producer::new(outbound), consumer: Consumer::new(inbound.clone()) }, inbound))
    }

    pub(crate) fn from_ends(producer: Producer, consumer: Consumer) -> Self {
        Self { producer, consumer }
    }

    /// [`Producer::send`] on the outbound ring.
    #[inline]
    pub fn send(&mut self, payload: &[u8], timeout: Duration) -> Result<()> {
        self.producer.send(payload, timeout)
    }

    /// [`Consumer::recv`] on the inbound ring.
    #[inline]
    pub fn recv(&mut self, timeout: Duration) -> Result<Message> {
        self.consumer.recv(timeout)
    }

    /// The outbound end.
    pub fn producer(&mut self) -> &mut Producer {
        &mut self.producer
    }

    /// The inbound end.
    pub fn consumer(&mut self) -> &mut Consumer {
        &mut self.consumer
    }

    /// Both ends, to close apart or to hand to threads, streams or kernels.
    pub fn split(self) -> (Producer, Consumer) {
        (self.producer, self.consumer)
    }
}

pub(super) fn check_spec(spec: &RingSpec) -> Result<()> {
    if spec.broadcast {
        return Err(Error::invalid("a channel's ring cannot be a broadcast"));
    }
    spec.geometry().map(drop)
}

fn import(name: &str, offer: &Offer) -> Result<RingMemory> {
    if offer.description.broadcast != 0 {
        return Err(Error::corrupt(name, "a broadcast ring in a channel"));
    }
    RingMemory::import(name, offer)
}
