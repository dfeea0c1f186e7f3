//! A large call whose bytes the copy engines move, so that it needs one block, and stores to one peer at a time.
//!
//! A pair has `SLOTS` slots each way: in the receiver's *landing* on its GPU if the sender has a link to that, and otherwise
//! in the sender's host memory. One stream copies pieces out, and another copies them in. The caller's stream has a round
//! for each piece, whose stamp says that the piece is out and that the one `LAG` before it has been read. A last round
//! frees all the slots, so every call starts at the first, as a graph's copies must. src/group/engine/model/ checks that.

use std::array::from_fn;

use super::launch::Launcher;
use super::memory::GroupMemory;
use crate::cuda::{Event, OwnStream, StreamHandle, call};
use crate::group::MOST_RANKS;
use crate::group::control::section_of;
use crate::group::plan::{COPIED_SLOTS as SLOTS, Exchange, Span, Topology, UNIT};
use crate::{Gpu, Result};

const LAG: usize = SLOTS / 2;

/// Where the slots of one pair and direction start.
#[derive(Clone, Copy, Default)]
struct Route {
    slots: u64,
    is_in_host: bool,
}

pub(super) struct Copier {
    /// For eager calls and for captured ones, since a stream stays in its capture until that ends.
    streams: [[OwnStream; 2]; 2],
    /// By slot: its piece is out, its round has ended, and it is in.
    events: [[Event; 3]; SLOTS],
    slot_bytes: usize,
    /// By peer.
    outbound: [Route; MOST_RANKS],
    inbound: [Route; MOST_RANKS],
    /// By rank. This rank's own is for pieces that are not aligned.
    landing: [u64; MOST_RANKS],
    /// By rank: where it puts a piece that is for all who have no link from it.
    for_all: [u64; MOST_RANKS],
}

/// # Safety
/// Both must be valid on the current context's GPU until the copy has run.
unsafe fn copy(stream: StreamHandle, to: u64, from: u64, len: usize) -> Result<()> {
    // SAFETY: the caller's promise. The driver tells host addresses from the GPU's.
    if len > 0 && to != from { unsafe { call!(cuMemcpyAsync(to, from, len, stream.0)) } } else { Ok(()) }
}

impl Copier {
    pub fn new(gpu: Gpu, rank: usize, topology: &Topology, memory: &GroupMemory) -> Result<Self> {
        let (slot_bytes, is_peer) = (topology.copied_slot_bytes(), |peer| peer < topology.size && peer != rank);
        let section = |index: usize| (index * SLOTS * slot_bytes) as u64;
        let route = |from, to| match topology.is_linked(from, to) {
            true => Route { slots: memory.landing_address(to) + section(from), is_in_host: false },
            false => Route { slots: memory.host_slots_address(from) + section(section_of(to, from)), is_in_host: true },
        };
        let streams = || Ok::<_, crate::Error>([OwnStream::new(gpu)?, OwnStream::new(gpu)?]);
        let events = || Ok::<_, crate::Error>([Event::new(gpu)?, Event::new(gpu)?, Event::new(gpu)?]);
        Ok(Self {
            streams: [streams()?, streams()?],
            events: [events()?, events()?, events()?, events()?],
            slot_bytes,
            outbound: from_fn(|peer| if is_peer(peer) { route(rank, peer) } else { Route::default() }),
            inbound: from_fn(|peer| if is_peer(peer) { route(peer, rank) } else { Route::default() }),
            landing: from_fn(|from| memory.landing_address(rank) + section(from)),
            for_all: from_fn(|from| if from < topology.size { memory.host_slots_address(from) } else { 0 }),
        })
    }

    /// With `compares`, every pair meets in the first round.
    ///
    /// # Safety
    /// As for `Launcher`'s methods.
    pub unsafe fn run(
        &self,
        launcher: &Launcher,
        stream: StreamHandle,
        exchange: &Exchange,
        compares: bool,
    ) -> Result<()> {
        let [out, back] = self.streams[usize::from(stream.is_capturing()?)].each_ref().map(|own| own.handle);
        let piece_bytes = launcher.topology.copied_piece_bytes(exchange);
        let (pieces, events) = (exchange.pieces(piece_bytes), |piece: usize| &self.events[piece % SLOTS]);
        let piece_at = |index| Piece {
            exchange,
            at: index * piece_bytes,
            piece_bytes,
            slot: (index % SLOTS * self.slot_bytes) as u64,
        };
        events(0)[1].chain(stream, out)?;
        // SAFETY: the caller's promise, and each slot has room for a piece.
        unsafe {
            for index in 0..pieces + LAG {
                if let Some(read) = index.checked_sub(LAG) {
                    events(read)[2].precede(stream)?;
                    self.finish(launcher, stream, &piece_at(read))?;
                }
                if index >= pieces {
                    continue;
                }
                let [is_out, has_met, is_in] = events(index);
                index.checked_sub(SLOTS - LAG).map(|freeing| events(freeing)[1].precede(out)).transpose()?;
                self.copy_out(out, &piece_at(index))?;
                is_out.chain(out, stream)?;
                launcher.launch_copied_round(stream, exchange, piece_bytes, Some(index), compares)?;
                has_met.chain(stream, back)?;
                self.copy_in(back, &piece_at(index))?;
                is_in.record(back)?;
            }
            launcher.launch_copied_round(stream, exchange, piece_bytes, None, false)
        }
    }

    unsafe fn copy_out(&self, stream: StreamHandle, piece: &Piece) -> Result<()> {
        let (&Exchange { rank, size, has_one_payload, .. }, mut is_in_host) = (piece.exchange, false);
        for peer in (1..size).map(|turn| (rank + turn) % size) {
            let (mut route, part) = (self.outbound[peer], piece.sent_to(peer));
            if has_one_payload && route.is_in_host && part.len > 0 {
                if std::mem::replace(&mut is_in_host, true) {
                    continue;
                }
                route.slots = self.for_all[rank];
            }
            // SAFETY: the caller's promise.
            unsafe { copy(stream, route.slots + piece.slot, part.address, part.len) }?;
        }
        Ok(())
    }

    /// What is to be reduced goes no further than the landing.
    unsafe fn copy_in(&self, stream: StreamHandle, piece: &Piece) -> Result<()> {
        let &Exchange { rank, size, has_one_payload, reduction, .. } = piece.exchange;
        (1..size).map(|turn| (rank + size - turn) % size).try_for_each(|peer| {
            let (route, part) = (self.inbound[peer], piece.received_from(peer));
            let slots = if has_one_payload && route.is_in_host { self.for_all[peer] } else { route.slots };
            let to = if reduction.is_some() { self.landing[peer] + piece.slot } else { part.address };
            // SAFETY: the caller's promise.
            unsafe { copy(stream, to, slots + piece.slot, part.len) }
        })
    }

    /// Adds this rank's own part.
    unsafe fn finish(&self, launcher: &Launcher, stream: StreamHandle, piece: &Piece) -> Result<()> {
        let (exchange, rank) = (piece.exchange, piece.exchange.rank);
        let (own, target, spare) = (piece.sent_to(rank), piece.received_from(rank), self.landing[rank] + piece.slot);
        let aligned = |span: Span| if span.address.is_multiple_of(UNIT as u64) { span.address } else { spare };
        let sources = from_fn(|from| if from == rank { aligned(own) } else { self.landing[from] + piece.slot });
        // SAFETY: the caller's promise.
        unsafe {
            if exchange.reduction.is_none() || target.len == 0 {
                return copy(stream, target.address, own.address, target.len);
            }
            copy(stream, aligned(own), own.address, own.len)?;
            launcher.launch_local_reduction(stream, exchange, sources, Span { address: aligned(target), ..target })?;
            copy(stream, target.address, aligned(target), target.len)
        }
    }
}

struct Piece<'a> {
    exchange: &'a Exchange,
    at: usize,
    piece_bytes: usize,
    /// From a route's first slot to its own.
    slot: u64,
}

impl Piece<'_> {
    fn sent_to(&self, peer: usize) -> Span {
        self.exchange.sends[peer].cut(self.at, self.piece_bytes)
    }

    fn received_from(&self, peer: usize) -> Span {
        self.exchange.receives[peer].cut(self.at, self.piece_bytes)
    }
}
