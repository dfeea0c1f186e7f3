//! The route from one rank: it takes pieces out of the rings, and into a receive or aside.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;

use super::copier::{Copier, Location};
use super::driver::{Mover, in_time};
use super::matcher::Shared;
use super::posted::{Route, Unexpected};
use super::record::*;
use super::transfer::Transfer;
use super::unloader::{deliver, zeroed_bytes};
use crate::memory::{GpuView, Part};
use crate::os::lock;
use crate::{Consumer, Error, Gpu, Header, Result};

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
    gpu_ring: Option<GpuView>,
    /// The slot at which the next record starts.
    position: u64,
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
        let has_its_ring = envelope.kind != PIECE_ON_GPU || self.gpu_ring.is_some();
        if is_next && has_its_ring && envelope.is_sound(self.position, header.len()) {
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
        Ok(taken.inspect(|()| self.position += envelope.slots() as u64).is_some())
    }

    /// # Safety
    /// `to` must be writable for the piece's length.
    unsafe fn take_piece(&mut self, envelope: &Envelope, to: Location, patience: Duration) -> Result<bool> {
        let gpu_ring = self.gpu_ring.as_ref().filter(|_| envelope.kind == PIECE_ON_GPU);
        match (to, gpu_ring) {
            (to, Some(view)) => {
                let from = Location::in_view(view).plus(gpu_offset(self.position));
                // SAFETY: the caller vouches for `to`. A sound piece lies inside the GPU ring, and its slots are
                // ours until the record is released.
                unsafe { self.copier.copy(from.gpu, to, from, envelope.piece_bytes) }?;
                // SAFETY: it writes nothing. DRAINED: the copy is done before the slots are released.
                unsafe { self.release(envelope, None, patience) }
            }
            (Location { gpu: Some(_), .. }, None) => {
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
            None => {
                Sink::Unexpected(Unexpected { source: self.peer, tag, element, bytes: zeroed_bytes(message_bytes)? })
            }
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
    fn offer_gpu_ring(&mut self, shared: &Shared) {
        // With no GPU there is nothing to be gained, and the sender says that it goes through the host.
        let Some(ordinal) = lock(&shared.posted).gpu.filter(|_| self.gpu_ring.is_none()) else { return };
        match Gpu::new(ordinal).and_then(|gpu| shared.peers.create_gpu_ring(self.peer, gpu)) {
            Ok(ring) => self.gpu_ring = Some(ring),
            Err(why) => tracing::warn!(
                "GPU memory from {} will come through host memory: {why}",
                shared.peers.member.describe(self.peer)
            ),
        }
    }
}

impl Mover for RecvQueue {
    fn step(&mut self, shared: &Arc<Shared>, patience: Duration) -> Result<bool> {
        // A rank that never made a ring cannot say there that it has left. What it did send comes first.
        let departure = shared.peers.departure_of(self.peer);
        let Some(envelope) = self.peek(shared, if departure.is_some() { Duration::ZERO } else { patience })? else {
            return departure.map_or(Ok(false), Err);
        };
        if envelope.kind == ASKS_FOR_GPU_RING {
            // The receive that this step waited for may have been met elsewhere, and a later one may bring a GPU.
            if !lock(&shared.posted).has_work(Route::From(self.peer)) {
                return Ok(false);
            }
            self.offer_gpu_ring(shared);
            // SAFETY: it writes nothing.
            return unsafe { self.release(&envelope, None, patience) };
        }
        if self.incoming.is_none() {
            self.incoming = self.begin(shared, &envelope)?;
        }
        let start = match self.incoming.as_mut().map(|incoming| &mut incoming.sink) {
            None => return Ok(false),
            Some(Sink::Receive(receive)) if envelope.offset == 0 && !receive.buffer.wait_until_ready(patience)? => {
                return Ok(false);
            }
            Some(Sink::Receive(receive)) => receive.buffer.start,
            Some(Sink::Unexpected(message)) => Location::of_mut(&mut message.bytes),
        };
        // SAFETY: the sink is as long as the message, a sound piece lies inside that, and a receive finishes
        // only after this step.
        if !unsafe { self.take_piece(&envelope, start.plus(envelope.offset), patience) }? {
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
