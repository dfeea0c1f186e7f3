//! Cuts one message into kernel launches. Pure arithmetic; `cuda/kernels/stream/transfer.cuh` does the rest.

use bytemuck::{Pod, Zeroable};

use crate::Header;
use crate::cuda::Grid;
use crate::layout::{Geometry, Label};

/// What one team moves between two fences. The `stream-graph` benchmark set these three.
const LARGEST_PIECE: usize = 64 << 10;
const SMALLEST_PIECE: usize = 4 << 10;
/// Teams that share a slot pay for an atomic, which is worth it only above this.
const UNSHARED_BYTES: usize = 16 << 10;
/// `MOST_TEAMS` in the kernel. Each team stands still during its fence, so more of them hide more.
const MOST_TEAMS: usize = 8;
/// What one block works on at once. Twice as much measured slower.
const MOST_BLOCK_BYTES: usize = 256 << 10;
/// What a grid works on at once while its peer's runs too. The `bandwidth` benchmark set it.
const MOST_SPINNING_BYTES: usize = 8 << 20;
const MOST_THREADS: usize = 512;
/// `DEPTH` in the kernel.
const DEPTH: u64 = 4;
/// What one block holds in its registers.
pub(super) const LEAN_BLOCK_BYTES: usize = MOST_THREADS * 16 * DEPTH as usize;
/// Keeps a launch's piece numbers within 32 bits.
const MOST_PIECES: u64 = 1 << 30;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Transfer {
    pub begin: u64,
    pub end: u64,
    pub first_slot: u64,
    /// The message's slots if this launch ends it, else zero.
    pub advance: u64,
    /// The slot at which the next launch starts.
    pub resume: u64,
    /// The address of the GPU's count of failed calls.
    pub failures: u64,
    pub first_piece: u32,
    pub pieces: u32,
    pub pieces_per_slot: u32,
    pub piece_bytes: u32,
    pub parked: u32,
    /// The next kernel on the stream may be launched while this one runs.
    pub overlaps: u32,
    pub label: Label,
}

const _: () = assert!(size_of::<Transfer>() == 224);

pub(super) struct Launch {
    pub transfer: Transfer,
    pub grid: Grid,
    /// How many slots it touches.
    pub slots: u64,
}

impl Launch {
    /// Whether it meets the terms of `LeanSpan` in the kernel, for a buffer at `address`.
    #[inline]
    pub fn is_lean(&self, geometry: &Geometry, address: u64) -> bool {
        let Transfer { begin, end, advance, pieces, pieces_per_slot, piece_bytes, parked, .. } = self.transfer;
        (begin, parked) == (0, 0)
            && pieces <= self.grid.blocks * self.grid.teams
            && advance != 0
            && address != 0
            && (address | end).is_multiple_of(16)
            && end.min(piece_bytes.into()) <= u64::from(self.grid.threads) * 16 * DEPTH
            && pieces_per_slot.is_power_of_two()
            && (pieces_per_slot * piece_bytes) as usize == geometry.slot_bytes
    }
}

pub(super) struct Plan<'a> {
    geometry: &'a Geometry,
    header: &'a Header,
    parked: bool,
    blocks: u32,
    piece_bytes: usize,
}

impl<'a> Plan<'a> {
    #[inline]
    pub fn new(geometry: &'a Geometry, header: &'a Header, parked: bool, blocks: u32) -> Self {
        let share = match header.len().min(geometry.slot_bytes) {
            ..=UNSHARED_BYTES => UNSHARED_BYTES,
            _ => (header.len() / blocks as usize).next_power_of_two().clamp(SMALLEST_PIECE, LARGEST_PIECE),
        };
        let piece_bytes = share.min(geometry.slot_bytes);
        Self { geometry, header, parked, blocks, piece_bytes }
    }

    /// The launches that move bytes `begin..end` of the message.
    #[inline]
    pub fn launches(&self, mut begin: u64, end: u64) -> impl Iterator<Item = Launch> {
        // A parked stream must not spin for a second lap, since the peer cannot run meanwhile.
        let window = if self.parked { self.geometry.capacity } else { MOST_PIECES / self.pieces_per_slot() };
        let window = window * self.geometry.slot_bytes as u64;
        let mut is_done = false;
        std::iter::from_fn(move || {
            let stop = end.min((begin / window + 1) * window);
            let launch = (!is_done).then(|| self.launch(begin, stop));
            (begin, is_done) = (stop, stop == end);
            launch
        })
    }

    #[inline]
    fn pieces_per_slot(&self) -> u64 {
        self.geometry.slot_bytes.div_ceil(self.piece_bytes) as u64
    }

    /// More teams than this gain nothing. Ends that run together have half of the ring each.
    #[inline]
    fn pieces_at_once(&self) -> u64 {
        let in_ring = self.geometry.capacity * self.pieces_per_slot();
        if self.parked { in_ring } else { in_ring.div_ceil(2).min((MOST_SPINNING_BYTES / self.piece_bytes) as u64) }
    }

    #[inline]
    fn launch(&self, begin: u64, end: u64) -> Launch {
        let (slot_bytes, piece_bytes) = (self.geometry.slot_bytes as u64, self.piece_bytes as u64);
        let (first_slot, last) = (begin / slot_bytes, end.saturating_sub(1));
        let slots = last / slot_bytes - first_slot + 1;
        let first_piece = begin % slot_bytes / piece_bytes;
        let pieces = (slots - 1) * self.pieces_per_slot() + last % slot_bytes / piece_bytes + 1 - first_piece;
        let advance = if end == self.header.len() as u64 { first_slot + slots } else { 0 };
        let transfer = Transfer {
            begin,
            end,
            first_slot,
            advance,
            resume: advance.max(end / slot_bytes),
            first_piece: first_piece as u32,
            pieces: pieces as u32,
            pieces_per_slot: self.pieces_per_slot() as u32,
            piece_bytes: piece_bytes as u32,
            parked: self.parked.into(),
            overlaps: 0,
            failures: 0,
            label: *self.header.label(),
        };
        let blocks = self.blocks.min(transfer.pieces);
        let teams = (pieces.min(self.pieces_at_once()).div_ceil(blocks.into()) as usize)
            .min(MOST_BLOCK_BYTES / self.piece_bytes)
            .min(MOST_TEAMS)
            .next_power_of_two();
        // One thread for each 16 bytes, and a warp that is free to check the header.
        let threads = ((end - begin).min(piece_bytes).div_ceil(16).next_multiple_of(32) + 32)
            .clamp(64, (MOST_THREADS / teams) as u64);
        Launch { transfer, grid: Grid { blocks, teams: teams as u32, threads: threads as u32 }, slots }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `piece_of` in the kernel: the slot and the range of the message.
    fn piece_of(geometry: &Geometry, transfer: &Transfer, index: u32) -> (u64, u64, u64) {
        let index = u64::from(index + transfer.first_piece);
        let (per_slot, piece_bytes) = (u64::from(transfer.pieces_per_slot), u64::from(transfer.piece_bytes));
        let slot = transfer.first_slot + index / per_slot;
        let start = slot * geometry.slot_bytes as u64 + index % per_slot * piece_bytes;
        let end = (start + piece_bytes).min((slot + 1) * geometry.slot_bytes as u64).min(transfer.end);
        (slot, start.max(transfer.begin), end)
    }

    proptest! {
        #[test]
        fn pieces_cover_a_gathered_message_exactly_once(
            lengths in prop::collection::vec(prop_oneof![0..40usize, 0..90_000usize], 1..450),
            slot_bytes in prop_oneof![Just(4096u64), Just(65536), Just(100_000), Just(1 << 20)],
            parked: bool,
            blocks in 1..133u32,
        ) {
            let geometry = Geometry::new(4, slot_bytes, false).unwrap();
            let header = Header::bytes(lengths.iter().sum());
            prop_assume!(!header.is_empty());
            let plan = Plan::new(&geometry, &header, parked, blocks);
            let (mut covered, mut advanced) = (0, Vec::new());
            for (list, end) in super::super::spans::lists(lengths.iter().map(|&len| (0, len)), &[]) {
                for launch in plan.launches(list.begin, end) {
                    prop_assert!(!parked || launch.slots <= geometry.capacity);
                    let Grid { teams, threads, .. } = launch.grid;
                    prop_assert!(teams as usize <= MOST_TEAMS && (teams * threads) as usize <= MOST_THREADS);
                    prop_assert!(threads >= 64 && threads.is_multiple_of(32));
                    for index in 0..launch.transfer.pieces {
                        let (slot, from, to) = piece_of(&geometry, &launch.transfer, index);
                        prop_assert!(from == covered && to > from && slot == from / geometry.slot_bytes as u64);
                        covered = to;
                    }
                    advanced.push(launch.transfer.advance);
                }
            }
            prop_assert_eq!(covered, header.len() as u64);
            prop_assert_eq!(advanced.pop(), Some(geometry.slots_for(header.len())));
            prop_assert!(advanced.iter().all(|&slots| slots == 0));
        }
    }

    #[test]
    fn a_long_message_gets_as_many_teams_as_the_ring_can_keep_busy() {
        let teams = |slots, slot_bytes, blocks| {
            let (geometry, header) = (Geometry::new(slots, slot_bytes, false).unwrap(), Header::bytes(64 << 20));
            let plan = |parked| Plan::new(&geometry, &header, parked, blocks);
            [false, true].map(|parked| plan(parked).launches(0, 64 << 20).next().unwrap().grid.teams)
        };
        assert_eq!(teams(2048, 16 << 10, 66), [8, 8]);
        assert_eq!(teams(2048, 16 << 10, 132), [4, 8]);
        assert_eq!(teams(256, 16 << 10, 66), [2, 4]);
        assert_eq!(teams(8, 4 << 20, 66), [2, 4]);
        assert_eq!(teams(8, 64 << 10, 66), [1, 1]);
    }

    #[test]
    fn an_empty_message_is_one_launch_that_takes_one_slot() {
        let (geometry, header) = (Geometry::new(4, 64, false).unwrap(), Header::bytes(0));
        let plan = Plan::new(&geometry, &header, true, 8);
        let launches: Vec<_> =
            plan.launches(0, 0).map(|launch| (launch.transfer.pieces, launch.transfer.advance)).collect();
        assert_eq!(launches, [(1, 1)]);
    }
}
