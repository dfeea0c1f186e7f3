//! The route to one rank: it cuts each send into pieces and puts them in the rings.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;

use super::copier::{Copier, Location};
use super::driver::{Caller, Mover, in_time};
use super::gpu_routes::Outbound;
use super::record::*;
use super::shared::Shared;
use super::transfer::Transfer;
use crate::group::plan::Path;
use crate::memory::Part;
use crate::os::lock;
use crate::{Error, Gpu, Header, Producer, RawStream, Result, wait};

/// How far the search for the route's GPU rings has come. A request is named by its record's kind.
#[derive(Default, Clone, Copy)]
enum GpuRings {
    #[default]
    Unsought,
    ToAskFor(u64),
    AskedFor(u64),
    Open(Gpu),
    Unavailable,
}

#[derive(Default)]
pub(super) struct SendQueue {
    peer: usize,
    /// Made for the first send.
    ring: Option<Producer>,
    gpu_rings: GpuRings,
    has_warned: bool,
    /// The slot at which the next record starts.
    position: u64,
    /// How much of the oldest send is in the rings.
    offset: usize,
    copier: Copier,
    /// A piece on its way from a GPU to the host ring.
    staged: Vec<u8>,
}

fn first_request() -> Result<u64> {
    Ok(if Path::of_process()? == Path::Host { ASKS_FOR_PINNED_RINGS } else { ASKS_FOR_RINGS })
}

impl SendQueue {
    pub fn to(peer: usize) -> Self {
        Self { peer, ..Self::default() }
    }

    fn ring(&mut self, shared: &Shared) -> Result<&mut Producer> {
        Ok(match &mut self.ring {
            Some(ring) => ring,
            none => none.insert(shared.peers.create_ring(self.peer)?),
        })
    }

    /// Says whether there was room in time.
    fn publish(&mut self, shared: &Shared, envelope: &Envelope, rest: Part, patience: Duration) -> Result<bool> {
        let parts = [Part::Host { address: std::ptr::from_ref(envelope) as usize, len: ENVELOPE_BYTES }, rest];
        // SAFETY: the envelope is borrowed, and `rest` is in a send that has not finished or in `staged`.
        let sent = unsafe { self.ring(shared)?.send_parts(&Header::bytes(envelope.record_bytes()), &parts, patience) };
        Ok(in_time(sent)?.inspect(|()| self.position += 1).is_some())
    }

    /// One step towards knowing whether there are GPU rings.
    #[cold]
    fn seek_gpu_rings(&mut self, shared: &Shared, gpu: Gpu, patience: Duration) -> Result<bool> {
        let GpuRings::AskedFor(kind) = self.gpu_rings else {
            let kind = if let GpuRings::ToAskFor(kind) = self.gpu_rings { kind } else { first_request()? };
            let request = Envelope { kind, sender: gpu.identity(), ..Envelope::zeroed() };
            let has_asked = self.publish(shared, &request, Part::Gap(0), patience)?;
            self.gpu_rings = if has_asked { GpuRings::AskedFor(kind) } else { GpuRings::ToAskFor(kind) };
            return Ok(has_asked);
        };
        if in_time(self.ring(shared)?.flush(patience))?.is_none() {
            return Ok(false);
        }
        self.gpu_rings = match Outbound::open(&shared.peers, self.peer, gpu) {
            Ok(Some(route)) => {
                route.watch(&shared.gpu_watch, self.peer);
                *lock(&shared.outbound[self.peer]) = Some(route);
                GpuRings::Open(gpu)
            }
            Ok(None) => {
                self.warn(shared, "that rank has not used a GPU, or could not make a ring on it");
                GpuRings::Unavailable
            }
            Err(gone @ Error::PeerDied { .. }) => return Err(gone),
            Err(why) => {
                self.warn(shared, why);
                if kind == ASKS_FOR_RINGS { GpuRings::ToAskFor(ASKS_FOR_PINNED_RINGS) } else { GpuRings::Unavailable }
            }
        };
        Ok(true)
    }

    fn warn(&mut self, shared: &Shared, why: impl Display) {
        if !std::mem::replace(&mut self.has_warned, true) {
            let peer = shared.peers.member().describe(self.peer);
            tracing::warn!("GPU memory sent to {peer} will go through host memory: {why}");
        }
    }

    fn envelope(&self, send: &Transfer, kind: u64, most: usize) -> Envelope {
        let (message_bytes, element, offset) = (send.buffer.len, send.buffer.element, self.offset);
        let piece_bytes = most.min(message_bytes - offset);
        Envelope { kind, tag: send.tag, message_bytes, offset, piece_bytes, element, ..Envelope::zeroed() }
    }

    /// So that a piece that has been taken from a GPU is sure to be published.
    fn await_slot(&mut self, shared: &Shared, patience: Duration) -> Result<bool> {
        let position = self.position;
        Ok(in_time(self.ring(shared)?.core().wait_for_room(position, ENVELOPE_BYTES, patience))?.is_some())
    }

    /// Gives the piece's envelope, or `None` if there was no room in time. So does the next.
    #[inline]
    fn queue_piece(
        &mut self,
        shared: &Shared,
        send: &Transfer,
        patience: Duration,
        posting: Option<&RawStream>,
    ) -> Result<Option<Envelope>> {
        let (envelope, peer) = (self.envelope(send, PIECE_ON_GPU, GPU_PIECE_BYTES), self.peer);
        if !self.await_slot(shared, patience)? {
            return Ok(None);
        }
        let ring = self.ring(shared)?.core();
        let queued = wait::until(&mut wait::Closely, patience, |_| {
            ring.check_peer()?;
            let route = &mut *lock(&shared.outbound[peer]);
            let route = route.as_mut().ok_or_else(|| shared.peers.member().closed_here())?;
            route
                .try_send(send, envelope.offset, envelope.piece_bytes, posting)
                .map(|is_queued| is_queued.then_some(()))
        })?;
        if queued.is_none() {
            return Ok(None);
        }
        // From here on its kernel finds that out.
        if send.buffer.may_be_spoiled() {
            return Err(shared.peers.give_up());
        }
        Ok(self.publish(shared, &envelope, Part::Gap(0), patience)?.then_some(envelope))
    }

    fn copy_piece(&mut self, shared: &Shared, send: &Transfer, patience: Duration) -> Result<Option<Envelope>> {
        let envelope = self.envelope(send, PIECE_FOLLOWS, HOST_PIECE_BYTES);
        let (mut from, len) = (send.buffer.start.plus(self.offset), envelope.piece_bytes);
        if from.gpu.is_some() {
            self.warn(shared, "it is not on the GPU from which the first message came");
            if !((self.offset > 0 || send.buffer.wait_until_ready(patience)?) && self.await_slot(shared, patience)?) {
                return Ok(None);
            }
            if send.buffer.may_be_spoiled() {
                return Err(shared.peers.give_up());
            }
            self.staged.resize(HOST_PIECE_BYTES, 0);
            let staged = Location::of_mut(&mut self.staged);
            // SAFETY: the piece lies inside a send that is ready and has not finished, and it fits `staged`.
            unsafe { self.copier.copy(from.gpu, staged, from, len) }?;
            from = staged;
        }
        let piece = Part::Host { address: from.address as usize, len };
        Ok(self.publish(shared, &envelope, piece, patience)?.then_some(envelope))
    }
}

impl Mover for SendQueue {
    fn step(&mut self, shared: &Arc<Shared>, patience: Duration, caller: Option<Caller>) -> Result<bool> {
        let Some(send) = lock(&shared.posted).next_send(self.peer) else { return Ok(false) };
        // A rank that never opened the ring cannot say there that it has left.
        shared.peers.departure_of(self.peer).map_or(Ok(()), Err)?;
        let sent = match (send.buffer.start.gpu, self.gpu_rings) {
            (Some(gpu), GpuRings::Open(open)) if gpu == open => {
                self.queue_piece(shared, &send, patience, Caller::stream_for(caller, &send))
            }
            (None, _) | (_, GpuRings::Open(_) | GpuRings::Unavailable) => self.copy_piece(shared, &send, patience),
            (Some(gpu), _) => return self.seek_gpu_rings(shared, gpu, patience),
        };
        let Some(envelope) = sent? else { return Ok(false) };
        self.offset += envelope.piece_bytes;
        send.count_piece();
        if envelope.is_last() {
            self.offset = 0;
            lock(&shared.posted).retire_send(self.peer);
            send.finish(Ok(self.peer));
        }
        Ok(true)
    }

    fn stop(&mut self, _: &Shared, _: &Error, is_orderly: bool) {
        if let Some(ring) = self.ring.take_if(|_| !is_orderly) {
            ring.abort();
        }
        *self = Self::to(self.peer);
    }
}
