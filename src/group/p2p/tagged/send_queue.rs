//! The route to one rank: it cuts each send into pieces and puts them in the rings.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;

use super::buffer::Buffer;
use super::copier::{Copier, Location};
use super::driver::{Mover, in_time};
use super::matcher::Shared;
use super::record::*;
use crate::memory::{GpuView, Part};
use crate::os::lock;
use crate::{Error, Gpu, Header, Producer, Result};

#[derive(Default)]
enum GpuRing {
    #[default]
    NotAskedFor,
    AskedFor,
    /// It is in the receiver's GPU memory, and this is how our GPU reaches it.
    Open(GpuView),
    Unavailable,
}

#[derive(Default)]
pub(super) struct SendQueue {
    peer: usize,
    /// Made for the first send.
    ring: Option<Producer>,
    gpu_ring: GpuRing,
    /// The slot at which the next record starts.
    position: u64,
    /// How much of the oldest send is in the rings.
    offset: usize,
    copier: Copier,
    /// A piece on its way from a GPU to the host ring.
    staged: Vec<u8>,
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
        Ok(in_time(sent)?.inspect(|()| self.position += envelope.slots() as u64).is_some())
    }

    /// One step towards knowing whether there is a GPU ring.
    #[cold]
    fn seek_gpu_ring(&mut self, shared: &Shared, gpu: Gpu, patience: Duration) -> Result<bool> {
        if let GpuRing::NotAskedFor = self.gpu_ring {
            let request = Envelope { kind: ASKS_FOR_GPU_RING, ..Envelope::zeroed() };
            let has_asked = self.publish(shared, &request, Part::Gap(0), patience)?;
            self.gpu_ring = if has_asked { GpuRing::AskedFor } else { GpuRing::NotAskedFor };
            return Ok(has_asked);
        }
        if in_time(self.ring(shared)?.flush(patience))?.is_none() {
            return Ok(false);
        }
        self.gpu_ring = match shared.peers.open_gpu_ring(self.peer, gpu) {
            Ok(view) => GpuRing::Open(view),
            Err(gone @ Error::PeerDied { .. }) => return Err(gone),
            Err(why) => {
                tracing::warn!(
                    "GPU memory sent to {} will go through host memory: {why}",
                    shared.peers.member.describe(self.peer)
                );
                GpuRing::Unavailable
            }
        };
        Ok(true)
    }

    /// Gives the piece's envelope, or `None` if there was no room in time.
    fn send_piece(
        &mut self,
        shared: &Shared,
        buffer: &Buffer,
        tag: u64,
        patience: Duration,
    ) -> Result<Option<Envelope>> {
        let from = buffer.start.plus(self.offset);
        let gpu_ring = match (&self.gpu_ring, from.gpu) {
            (GpuRing::Open(view), Some(_)) => Some(Location::in_view(view)),
            _ => None,
        };
        let (kind, most) =
            gpu_ring.map_or((PIECE_FOLLOWS, HOST_PIECE_BYTES), |_| (PIECE_ON_GPU, most_on_gpu(self.position)));
        let (offset, len) = (self.offset, most.min(buffer.len - self.offset));
        let envelope = Envelope {
            kind,
            tag,
            message_bytes: buffer.len,
            offset,
            piece_bytes: len,
            element: buffer.element,
            padding: [0; 5],
        };
        let mut rest = Part::Host { address: from.address as usize, len };
        if from.gpu.is_some() {
            let position = self.position;
            // DRAINED: once the record's slots are released, the receiver has copied out of their GPU slots.
            if in_time(self.ring(shared)?.core().wait_for_room(position, envelope.record_bytes(), patience))?.is_none()
            {
                return Ok(None);
            }
            let (runner, to);
            if let Some(start) = gpu_ring {
                (runner, to, rest) =
                    (start.gpu, start.plus(gpu_offset(position)), Part::Gap(envelope.record_bytes() - ENVELOPE_BYTES));
            } else {
                self.staged.resize(HOST_PIECE_BYTES, 0);
                (runner, to) = (from.gpu, Location::of_mut(&mut self.staged));
                rest = Part::Host { address: to.address as usize, len };
            }
            // SAFETY: the piece lies inside a send that is ready and has not finished. It fits `staged`, or
            // the GPU slots that are ours until the record is published.
            unsafe { self.copier.copy(runner, to, from, len) }?;
        }
        // FILLED: the copy is done before the record's stamp moves.
        Ok(self.publish(shared, &envelope, rest, patience)?.then_some(envelope))
    }
}

impl Mover for SendQueue {
    fn step(&mut self, shared: &Arc<Shared>, patience: Duration) -> Result<bool> {
        let Some(send) = lock(&shared.posted).next_send(self.peer) else { return Ok(false) };
        // A rank that never opened the ring cannot say there that it has left.
        shared.peers.departure_of(self.peer).map_or(Ok(()), Err)?;
        if let (Some(gpu), GpuRing::NotAskedFor | GpuRing::AskedFor) = (send.buffer.start.gpu, &self.gpu_ring) {
            return self.seek_gpu_ring(shared, gpu, patience);
        }
        if self.offset == 0 && !send.buffer.wait_until_ready(patience)? {
            return Ok(false);
        }
        if self.offset == 0 && send.buffer.may_be_spoiled() {
            return Err(shared.peers.give_up());
        }
        let Some(envelope) = self.send_piece(shared, &send.buffer, send.tag, patience)? else { return Ok(false) };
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
