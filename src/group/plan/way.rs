//! The ways in which a collective may move its bytes, and which of them a topology has found fastest.
//! All give the same bits.

use std::fmt;

use super::{Kind, Topology};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Transport {
    /// The receiver polls the values themselves.
    LowLatency,
    /// Kernels store pieces into each receiver's inbox.
    Pushed,
    /// Kernels store each piece once, into their own outbox, and all receivers load it from there.
    Pulled,
    /// The copy engines move the pieces, to one peer at a time.
    Copied,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Way {
    pub transport: Transport,
    /// An all-reduce is two-shot, and a broadcast or a reduction is relayed.
    pub shares_work: bool,
    /// Of pipelined kernels: an index into the topology's shapes.
    pub shape: u8,
}

impl Way {
    pub const fn by(transport: Transport, shares_work: bool) -> Self {
        Self { transport, shares_work, shape: 0 }
    }

    pub fn is_pipelined(self) -> bool {
        matches!(self.transport, Transport::Pushed | Transport::Pulled)
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["low-latency", "pushed", "pulled", "copied"][self.transport as usize])?;
        if self.shares_work {
            f.write_str("-shared")?;
        }
        if self.is_pipelined() { write!(f, "-{}", self.shape) } else { Ok(()) }
    }
}

/// Each stands for those that move as it does.
pub(crate) const TUNED_KINDS: [Kind; 6] =
    [Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter, Kind::Broadcast, Kind::Reduce, Kind::AllToAll];
/// Of a call's larger buffer. Each stands for the lengths down to the one before it, and the last for all above too.
pub(crate) const TUNED_LENGTHS: [usize; 12] = {
    let (mut lengths, mut at) = ([16 << 20; 12], 0);
    while at < 11 {
        (lengths[at], at) = (4 << 10 << at, at + 1);
    }
    lengths
};

/// For each of those kinds and lengths. `None` stands for the usual way.
pub(crate) type Choices = [[Option<Way>; TUNED_LENGTHS.len()]; TUNED_KINDS.len()];

/// Below this, a low-latency round has ended on NVLink before a pipeline's fences have, unless one rank sends it all.
const FENCES_PAY_FROM: usize = 1 << 20;
/// Below this, the copy engines' rounds cost more than they gain.
const COPIED_FROM: usize = 2 << 20;
/// From this they are the usual way over PCIe, where they are about as fast as kernels and need no SMs.
const USUALLY_COPIED_FROM: usize = 8 << 20;

#[inline]
fn row_of(kind: Kind) -> usize {
    TUNED_KINDS.iter().position(|&tuned| tuned == kind).unwrap_or(2)
}

#[inline]
fn column_of(len: usize) -> usize {
    (len.div_ceil(TUNED_LENGTHS[0]).next_power_of_two().ilog2() as usize).min(TUNED_LENGTHS.len() - 1)
}

impl Topology {
    /// `len` is the call's larger buffer.
    #[inline]
    pub fn tuned_way(&self, kind: Kind, len: usize) -> Option<Way> {
        self.choices[row_of(kind)][column_of(len)]
    }

    /// Chooses `way` for such calls, from that length up.
    pub fn choose(&mut self, kind: Kind, from: usize, way: Way) {
        self.choices[row_of(kind)][column_of(from)..].fill(Some(way));
    }

    /// What a call tries first, if nothing was timed for it.
    #[inline]
    pub fn usual_way(&self, kind: Kind, len: usize) -> Way {
        match self.low_latency_lanes == 0 || self.through_host && (self.size > 2 || len > 16 << 10) {
            true => self.bulk_way(kind, len, true),
            false => Way::by(Transport::LowLatency, kind == Kind::AllReduce && len >= self.two_shot_from()),
        }
    }

    /// For a call that cannot go the way that it tried.
    pub fn bulk_way(&self, kind: Kind, len: usize, may_copy: bool) -> Way {
        let pulls = self.outbox_slot_bytes > 0 && (self.is_on_one_gpu || self.through_host);
        let shares_work = match kind {
            Kind::AllReduce => len >= self.two_shot_from(),
            Kind::Broadcast | Kind::Reduce => !(pulls && kind == Kind::Broadcast) && self.relays(len),
            _ => false,
        };
        let is_relayed = shares_work && kind != Kind::AllReduce;
        let copies = may_copy
            && self.can_copy
            && !self.shares_copy_engines
            && self.crosses_pcie
            && len >= USUALLY_COPIED_FROM
            && !is_relayed;
        let transport = if pulls && !is_relayed { Transport::Pulled } else { Transport::Pushed };
        Way::by(if copies { Transport::Copied } else { transport }, shares_work)
    }

    /// The ways that are worth timing for such a call.
    pub fn candidates(&self, kind: Kind, len: usize) -> Vec<Way> {
        use Transport::*;
        let (is_sum, has_peers) = (kind == Kind::AllReduce, self.size > 2);
        let can_pull =
            self.outbox_slot_bytes > 0 && matches!(kind, Kind::AllReduce | Kind::AllGather | Kind::Broadcast);
        let can_share = has_peers && (is_sum || kind.has_root() && self.can_relay() && len >= 256 << 10);
        let is_worth = |way: &Way| {
            let is_relayed = way.shares_work && !is_sum;
            let is_wasteful = is_sum && has_peers && !way.shares_work && len >= 1 << 20
                || way.is_pipelined() && !self.crosses_pcie && !kind.has_root() && len < FENCES_PAY_FROM;
            (can_share || !way.shares_work)
                && !is_wasteful
                && match way.transport {
                    LowLatency if kind == Kind::AllToAll => len / self.size <= self.uneven_capacity(),
                    LowLatency => !is_relayed,
                    // Through the host, one write always beats several.
                    Pushed => !(can_pull && self.through_host),
                    Pulled => can_pull && !is_relayed,
                    Copied => self.can_copy && len >= COPIED_FROM && !is_relayed,
                }
        };
        let ways = [LowLatency, Pulled, Pushed, Copied]
            .into_iter()
            .flat_map(|by| [false, true].map(|shares| Way::by(by, shares)));
        let shapes = |way: Way| {
            (0..if way.is_pipelined() { self.shapes().len().max(1) as u8 } else { 1 })
                .map(move |shape| Way { shape, ..way })
        };
        ways.filter(is_worth).flat_map(shapes).collect()
    }
}
