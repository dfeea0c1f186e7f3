use super::{Call, Reduction, Span, UNIT};
use crate::group::MOST_RANKS;

pub(crate) type Parts = [Span; MOST_RANKS];

/// Each array is by rank. This rank's own entries are its own contribution and where that goes.
#[derive(Clone, Copy)]
pub(crate) struct Exchange {
    pub rank: usize,
    pub size: usize,
    pub sends: Parts,
    /// In a reduction they are all the same.
    pub receives: Parts,
    pub calls: [Call; MOST_RANKS],
    pub expected: [Call; MOST_RANKS],
    pub reduction: Option<Reduction>,
    /// The longest part of any rank, where the calls prove that all ranks know it.
    pub longest: Option<usize>,
    /// The peers to which a rank sends anything all get the same bytes.
    pub has_one_payload: bool,
    /// That of its collective, if it has one. Most pairs then move nothing.
    pub root: Option<usize>,
}

impl Exchange {
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.size).filter(move |&peer| peer != rank)
    }

    #[inline]
    pub fn has_one_source(&self) -> bool {
        self.sends[1..self.size].iter().all(|&part| part == self.sends[0])
    }

    /// What this rank sends to others, if it `has_one_payload`.
    #[inline]
    pub fn payload(&self) -> Option<Span> {
        self.peers().map(|peer| self.sends[peer]).find(|part| part.len > 0)
    }

    /// Whether its addresses are those of a coalesced call's list.
    #[inline]
    pub fn is_listed(&self) -> bool {
        self.sends[self.rank].is_made_up()
    }

    /// Whether every part is whole units of that many bytes, and aligned to them.
    #[inline]
    pub fn is_in_units_of(&self, unit: usize) -> bool {
        let is_whole = |part: &Span| part.len == 0 || (part.address | part.len as u64).is_multiple_of(unit as u64);
        self.sends[..self.size].iter().chain(&self.receives[..self.size]).all(is_whole)
    }

    /// Whether the quickest kernels can do it.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.reduction.is_none_or(|sum| sum.is_float_sum(self.size) && !sum.is_scaled()) && self.is_in_units_of(UNIT)
    }

    /// The longest part that this rank sends or receives.
    #[inline]
    pub fn longest_here(&self) -> usize {
        (0..self.size).map(|peer| self.sends[peer].len.max(self.receives[peer].len)).max().unwrap_or(0)
    }

    /// The same calls, with only the parts whose length is `wanted`.
    pub fn only(&self, wanted: impl Fn(usize) -> bool) -> Self {
        let keep = |part: Span| if wanted(part.len) { part } else { Span::default() };
        Self { sends: self.sends.map(keep), receives: self.receives.map(keep), ..*self }
    }

    /// Both ranks of a pair count the same, or else their calls differ.
    #[inline]
    pub fn pieces_with(&self, peer: usize, piece_bytes: usize) -> usize {
        self.sends[peer].len.max(self.receives[peer].len).div_ceil(piece_bytes).max(1)
    }

    #[inline]
    pub fn pieces(&self, piece_bytes: usize) -> usize {
        (0..self.size).map(|peer| self.pieces_with(peer, piece_bytes)).max().unwrap_or(1)
    }
}
