//! The route from one rank: it takes pieces out of the rings, and into a receive or aside.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::Zeroable;

use super::copier::{Copier, Location, zeroed_bytes};
use super::driver::{Caller, Mover, in_time};
use super::gpu_routes::Inbound;
use super::posted::{Route, Unexpected};
use super::record::*;
use super::shared::Shared;
use super::transfer::Transfer;
use super::unloader::deliver;
use crate::memory::Part;
use crate::os::lock;
use crate::{Consumer, Error, Gpu, Header, Result, wait};

/// Where a message goes.
enum Sink {
    Receive(Arc<Transfer>),
    Unexpected(Unexpected),
}

struct Incoming {
    sink: Sink,
    message_bytes: usize,
    /// How much of it has been taken.
    offset: usize,
}

#[derive(Default)]
pub(super) struct RecvQueue {
    peer: usize,
    /// The sender makes it for its first send.
    ring: Option<Consumer>,
    /// That of the route's GPU rings.
    gpu: Option<Gpu>,
    incoming: Option<Incoming>,
    copier: Copier,
    /// A piece on its way from the host ring to a GPU.
    staged: Vec<u8>,
}

impl RecvQueue {
    pub fn from(peer: usize) -> Self {
        Self { peer, ..Self::default() }
    }

    /// Waits for the next record, and leaves it in the ring.
    fn peek(&mut self, shared: &Shared, patience: Duration) -> Result<Option<Envelope>> {
        if self.ring.is_none() {
            self.ring = shared.peers.open_ring(self.peer, patience)?;
        }
        let Some(ring) = &mut self.ring else { return Ok(None) };
        let Some(header) = in_time(ring.peek(patience))? else { return Ok(None) };
        let mut envelope = Envelope::zeroed();
        if header.len() >= ENVELOPE_BYTES {
            ring.peek_payload(bytemuck::bytes_of_mut(&mut envelope), Duration::ZERO)?;
        }
        let is_next = match &self.incoming {
            Some(incoming) => (envelope.message_bytes, envelope.offset) == (incoming.message_bytes, incoming.offset),
            None => envelope.offset == 0,
        };
        let has_its_ring = envelope.kind != PIECE_ON_GPU || self.gpu.is_some();
        if is_next && has_its_ring && envelope.is_sound(header.len()) {
            return Ok(Some(envelope));
        }
        Err(Error::corrupt(ring.info().name(), "a piece that fits no tagged message"))
    }

    /// Takes the record out of the ring, and says whether all of its slots came in time.
    ///
    /// # Safety
    /// `to`, if given, must be host memory with room for a piece that follows its envelope.
    unsafe fn release(&mut self, envelope: &Envelope, to: Option<Location>, patience: Duration) -> Result<bool> {
        let len = envelope.record_bytes() - ENVELOPE_BYTES;
        let rest = to.map_or(Part::Gap(len), |to| Part::Host { address: to.address as usize, len });
        let (header, parts) = (Header::bytes(envelope.record_bytes()), [Part::Gap(ENVELOPE_BYTES), rest]);
        let ring = self.ring.as_mut().expect("the record was seen in it");
        // SAFETY: the caller's promise.
        let taken = in_time(unsafe { ring.recv_parts(&header, &parts, patience) })?;
        Ok(taken.is_some())
    }

    /// Says whether `attempt` took a piece out of the GPU ring in time, and then releases its record.
    #[inline]
    fn take_from_gpu(
        &mut self,
        shared: &Shared,
        envelope: &Envelope,
        patience: Duration,
        mut attempt: impl FnMut(&mut Inbound, &mut Copier) -> Result<bool>,
    ) -> Result<bool> {
        let taken = wait::until(&mut wait::Closely, patience, |_| {
            let route = &mut *lock(&shared.inbound[self.peer]);
            let route = route.as_mut().ok_or_else(|| shared.peers.member().closed_here())?;
            attempt(route, &mut self.copier).map(|is_taken| is_taken.then_some(()))
        })?;
        // SAFETY: it writes nothing.
        taken.map_or(Ok(false), |()| unsafe { self.release(envelope, None, patience) })
    }

    /// Queues a piece straight into its receive.
    #[inline]
    fn queue_piece(
        &mut self,
        shared: &Shared,
        envelope: &Envelope,
        receive: &Transfer,
        patience: Duration,
        caller: Option<Caller>,
    ) -> Result<bool> {
        let (peer, piece) = (self.peer, (envelope.offset, envelope.piece_bytes));
        // The receives behind it must not wait for that stream.
        let waiting = Caller::stream_for(caller, receive).filter(|_| !lock(&shared.posted).awaits_any_from(peer));
        self.take_from_gpu(shared, envelope, patience, |route, _| {
            // A rank that has gone may not have sent all that it announced.
            let may_wait = receive.is_awaited.load(Relaxed) && shared.peers.departure_of(peer).is_none();
            route.try_recv(receive, piece, may_wait.then(|| *lock(&shared.timeout)), waiting)
        })
    }

    /// # Safety
    /// `to` must be writable for the piece's length.
    unsafe fn copy_piece(
        &mut self,
        shared: &Shared,
        envelope: &Envelope,
        to: Location,
        patience: Duration,
    ) -> Result<bool> {
        match (envelope.kind, to.gpu) {
            // SAFETY: the caller's promise, and a sound piece is no longer than a piece may be.
            (PIECE_ON_GPU, _) => self.take_from_gpu(shared, envelope, patience, |route, copier| unsafe {
                route.try_copy_out(copier, to, envelope.piece_bytes)
            }),
            (_, Some(_)) => {
                self.staged.resize(HOST_PIECE_BYTES, 0);
                let staged = Location::of_mut(&mut self.staged);
                // SAFETY: a sound piece fits `staged`.
                let has_come = unsafe { self.release(envelope, Some(staged), patience) }?;
                // SAFETY: as above, and the caller vouches for `to`.
                unsafe { self.copier.copy(to.gpu, to, staged, if has_come { envelope.piece_bytes } else { 0 }) }?;
                Ok(has_come)
            }
            // SAFETY: the caller's promise.
            _ => unsafe { self.release(envelope, Some(to), patience) },
        }
    }

    /// Chooses where a new message goes. `None` if no receive is waiting any more.
    fn begin(&self, shared: &Shared, envelope: &Envelope) -> Result<Option<Incoming>> {
        let Envelope { tag, element, message_bytes, .. } = *envelope;
        let mut posted = lock(&shared.posted);
        let receive = posted.claim(&shared.peers, (self.peer, tag), &element, message_bytes);
        if receive.is_none() && !posted.has_work(Route::From(self.peer)) {
            return Ok(None);
        }
        posted.set_mid_message(self.peer, true);
        drop(posted);
        let sink = match receive {
            None => Sink::Unexpected(Unexpected {
                source: self.peer,
                tag,
                element,
                bytes: zeroed_bytes(message_bytes)?,
                lent: None,
            }),
            Some(receive) => Sink::Receive(receive),
        };
        Ok(Some(Incoming { sink, message_bytes, offset: 0 }))
    }

    fn complete(&mut self, shared: &Arc<Shared>) {
        let mut posted = lock(&shared.posted);
        posted.set_mid_message(self.peer, false);
        match self.incoming.take().map(|incoming| incoming.sink) {
            Some(Sink::Receive(receive)) => receive.finish(Ok(self.peer)),
            Some(Sink::Unexpected(message)) => {
                let met = posted.keep(&shared.peers, message);
                drop(posted);
                met.into_iter().for_each(|(receive, message)| deliver(shared, receive, message));
            }
            None => {}
        }
    }

    #[cold]
    fn offer_gpu_rings(&mut self, shared: &Shared, request: &Envelope) {
        // With no GPU there is nothing to be gained, and the sender says that it goes through the host.
        let Some(ordinal) = lock(&shared.posted).gpu else { return };
        let (peers, is_pinned) = (&shared.peers, request.kind == ASKS_FOR_PINNED_RINGS);
        let offer = |is_pinned| Inbound::offer(peers, self.peer, &request.sender, Gpu::new(ordinal)?, is_pinned);
        let warn = |why: &Error| {
            tracing::warn!(
                "GPU memory from {} will come through host memory: {why}",
                peers.member().describe(self.peer)
            );
        };
        let offered = match offer(is_pinned) {
            Err(refusal @ Error::NoGpu { .. }) if !is_pinned => offer(true).inspect(|_| warn(&refusal)),
            offered => offered,
        };
        match offered {
            Ok(route) => {
                self.gpu = Some(route.gpu());
                route.watch(&shared.gpu_watch, self.peer);
                *lock(&shared.inbound[self.peer]) = Some(route);
            }
            Err(why) => warn(&why),
        }
    }
}

impl Mover for RecvQueue {
    fn step(&mut self, shared: &Arc<Shared>, patience: Duration, caller: Option<Caller>) -> Result<bool> {
        // A rank that never made a ring cannot say there that it has left. What it did send comes first.
        let departure = shared.peers.departure_of(self.peer);
        let Some(envelope) = self.peek(shared, if departure.is_some() { Duration::ZERO } else { patience })? else {
            return departure.map_or(Ok(false), Err);
        };
        if let ASKS_FOR_RINGS | ASKS_FOR_PINNED_RINGS = envelope.kind {
            // The receive that this step waited for may have been met elsewhere, and a later one may bring a GPU.
            if !lock(&shared.posted).has_work(Route::From(self.peer)) {
                return Ok(false);
            }
            self.offer_gpu_rings(shared, &envelope);
            // SAFETY: it writes nothing.
            return unsafe { self.release(&envelope, None, patience) };
        }
        if self.incoming.is_none() {
            self.incoming = self.begin(shared, &envelope)?;
        }
        let is_taken = match self.incoming.as_mut().map(|incoming| &mut incoming.sink) {
            None => false,
            Some(Sink::Receive(receive)) if envelope.kind == PIECE_ON_GPU && receive.buffer.start.gpu == self.gpu => {
                let receive = receive.clone();
                self.queue_piece(shared, &envelope, &receive, patience, caller)?
            }
            Some(Sink::Receive(receive)) if envelope.offset == 0 && !receive.buffer.wait_until_ready(patience)? => {
                false
            }
            Some(sink) => {
                let start = match sink {
                    Sink::Receive(receive) => receive.buffer.start,
                    Sink::Unexpected(message) => Location::of_mut(&mut message.bytes),
                };
                // SAFETY: the sink is as long as the message, a sound piece lies inside that, and a receive finishes
                // only after this step.
                unsafe { self.copy_piece(shared, &envelope, start.plus(envelope.offset), patience) }?
            }
        };
        if !is_taken {
            return Ok(false);
        }
        match &mut self.incoming {
            Some(incoming) if !envelope.is_last() => {
                incoming.offset += envelope.piece_bytes;
                if let Sink::Receive(receive) = &incoming.sink {
                    receive.count_piece();
                }
            }
            _ => self.complete(shared),
        }
        Ok(true)
    }

    fn stop(&mut self, shared: &Shared, error: &Error, is_orderly: bool) {
        // The sender hears only through a ring that this side has opened.
        let ring = self.ring.take().or_else(|| shared.peers.open_ring(self.peer, Duration::ZERO).ok()?);
        if let (Some(ring), false) = (&ring, is_orderly) {
            ring.core().give_up();
        }
        if let Some(Incoming { sink: Sink::Receive(receive), .. }) = &self.incoming {
            receive.finish(Err(error.clone()));
        }
        *self = Self::from(self.peer);
    }
}
