//! How many SMs the waiting kernels of a GPU may take. Pure arithmetic.
//!
//! The GPU gives each block an empty SM while it has one, and a matmul needs an SM to itself. So a block that waits
//! counts as a whole SM.

use std::collections::HashMap;
use std::convert::identity;

use bytemuck::{Pod, Zeroable};

/// The SMs that waiting blocks may take. The rest are for the work of a late peer, and for newcomers, which always get one
/// block.
pub(crate) fn budget(multiprocessors: u32) -> u32 {
    multiprocessors.saturating_sub((multiprocessors / 8).max(2))
}

/// A grid that may wait for a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Footprint {
    pub blocks: u32,
    /// It may be resident beside the grid before it.
    pub starts_early: bool,
    /// The next grid may be resident beside it.
    pub overlaps: bool,
    /// It follows a barrier, which has shown that its peers have come. Its group has planned for all their grids to fit.
    pub is_brief: bool,
}

impl Footprint {
    /// So that its stream has at most `cap` blocks resident.
    #[inline]
    pub fn within(self, cap: u32) -> Self {
        let fits_twice = self.blocks <= cap / 2;
        let (starts_early, overlaps) =
            (self.starts_early && (fits_twice || self.is_brief), self.overlaps && fits_twice);
        Self { blocks: self.blocks.min(cap), starts_early, overlaps, ..self }
    }

    #[inline]
    pub(super) fn demand(self) -> Demand {
        let blocks_if = |it| if it { self.blocks as u16 } else { 0 };
        Demand([!self.is_brief, self.is_brief, self.starts_early && !self.is_brief, self.overlaps].map(blocks_if))
    }
}

/// The widest of some grids: of those that may wait long, the brief ones, those that start early, and those that overlap.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Demand([u16; 4]);

impl Demand {
    pub const NONE: Self = Self([0; 4]);

    #[inline]
    pub fn with(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].max(other.0[at])))
    }

    #[inline]
    pub fn covers(self, other: Self) -> bool {
        self.with(other) == self
    }

    fn within(self, cap: u32) -> Self {
        let caps = [cap, cap, cap / 2, cap / 2];
        Self(std::array::from_fn(|at| u32::from(self.0[at]).min(caps[at]) as u16))
    }

    fn without_brief(self) -> Self {
        Self([self.0[0], 0, self.0[2], self.0[3]])
    }

    /// Of grids on one stream.
    fn resident(self, counts_brief: bool) -> u32 {
        let [long, brief, early, overlapping] = self.0.map(u32::from);
        long.max(early + overlapping).max(if counts_brief { brief } else { 0 })
    }
}

/// What one rank or end says in the ledger.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    /// The same in every member of a group or a ring.
    pub party: u64,
    /// How many those are. Zero if it may wait for someone who keeps no entry here.
    pub members: u64,
    /// Entries with the same one run their grids in turn.
    pub stream: u64,
    pub wanted: Demand,
    /// What its queued work and its graphs may take.
    pub held: Demand,
}

/// The most blocks that can wait at once, if each entry has that demand.
pub(super) fn resident(entries: &[Entry], demand_of: impl Fn(usize) -> Demand) -> u32 {
    let counts_brief = entries.iter().any(|entry| entry.party != entries[0].party);
    // Streams that wait for each other are a *cluster*, which is named for one of its entries.
    let mut clusters = Vec::from_iter(0..entries.len());
    let (mut streams, mut parties) = (HashMap::new(), HashMap::new());
    for (at, entry) in entries.iter().enumerate() {
        let (on_stream, demand) = streams.entry(entry.stream).or_insert((at, Demand::NONE));
        let (in_party, count) = parties.entry(entry.party).or_insert((at, 0));
        (*demand, *count) = (demand.with(demand_of(at)), *count + 1);
        for other in [*on_stream, *in_party] {
            let own = root(&clusters, at);
            clusters[own] = root(&clusters, other);
        }
    }
    // Unless a cluster waits for someone outside it, one of its streams is the late one, and has no grid waiting.
    let (mut total, mut least) = (0, vec![None::<u32>; entries.len()]);
    for (at, demand) in streams.into_values() {
        let (blocks, least) = (demand.resident(counts_brief), &mut least[root(&clusters, at)]);
        (total, *least) = (total + blocks, Some(least.map_or(blocks, |least| least.min(blocks))));
    }
    for (at, _) in parties.into_values().filter(|&(at, count)| count != entries[at].members) {
        least[root(&clusters, at)] = None;
    }
    total - least.into_iter().flatten().sum::<u32>()
}

fn root(clusters: &[usize], mut at: usize) -> usize {
    while clusters[at] != at {
        at = clusters[at];
    }
    at
}

/// More than any grid needs.
pub(super) const NO_CAP: u32 = 1 << 12;

/// The largest cap up to `most` that `fits`, and at least 1. What fits one cap fits every smaller one.
fn largest(most: u32, fits: impl Fn(u32) -> bool) -> u32 {
    let (mut least, mut past) = if fits(most) { (most, most) } else { (1, most) };
    while least + 1 < past {
        let middle = least.midpoint(past);
        *(if fits(middle) { &mut least } else { &mut past }) = middle;
    }
    least
}

/// The cap for every stream with which all get what they want, as far as that fits.
pub(super) fn fair_cap(entries: &[Entry], budget: u32) -> u32 {
    largest(NO_CAP, |cap| resident(entries, |at| entries[at].wanted.within(cap)) <= budget)
}

/// The cap, up to `most`, with which the entry at `own` may launch `grid` behind its grids that `used` describes.
pub(super) fn free_cap(
    entries: &[Entry],
    (own, used): (usize, Demand),
    grid: Footprint,
    budget: u32,
    most: u32,
) -> u32 {
    let total = |demand, part: fn(Demand) -> Demand| {
        resident(entries, |at| part(if at == own { demand } else { entries[at].held }))
    };
    // A group that was alone may hold more for its brief grids.
    let ceiling = budget.max(total(Demand::NONE, identity));
    let is_free = |demand| total(demand, Demand::without_brief) <= budget && total(demand, identity) <= ceiling;
    let fits = |demand| entries[own].held.covers(demand) || is_free(used.with(demand));
    largest(most, |cap| fits(grid.within(cap).demand()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const BUDGET: u32 = 116;

    fn grid(blocks: u32, overlaps: bool) -> Footprint {
        Footprint { blocks, starts_early: overlaps, overlaps, is_brief: false }
    }

    fn party(party: u64, streams: impl IntoIterator<Item = u64>, grid: Footprint) -> Vec<Entry> {
        let streams = Vec::from_iter(streams);
        let (members, wanted) = (streams.len() as u64, grid.demand());
        streams.iter().map(|&stream| Entry { party, members, stream, wanted, held: Demand::NONE }).collect()
    }

    #[test]
    fn a_lone_group_has_what_it_planned_and_so_have_two_on_the_same_streams() {
        assert_eq!(budget(132), BUDGET);
        assert_eq!(fair_cap(&party(1, 0..8, grid(8, true)), BUDGET), NO_CAP);
        assert_eq!(fair_cap(&party(1, 0..2, Footprint { is_brief: true, ..grid(128, false) }), BUDGET), NO_CAP);
        assert_eq!(fair_cap(&[1, 2].map(|group| party(group, 0..4, grid(32, false))).concat(), BUDGET), NO_CAP);
    }

    #[test]
    fn groups_that_can_wait_at_once_share_the_gpu() {
        let pairs = |grid| Vec::from_iter((0..4).flat_map(|pair| party(pair, [2 * pair, 2 * pair + 1], grid)));
        assert_eq!(fair_cap(&pairs(grid(64, false)), BUDGET), 29);
        assert_eq!(fair_cap(&pairs(Footprint { is_brief: true, ..grid(128, false) }), BUDGET), 29);
        assert_eq!(fair_cap(&[party(1, 0..4, grid(32, false)), party(2, 4..8, grid(32, false))].concat(), BUDGET), 19);
    }

    #[test]
    fn all_wait_for_a_member_that_has_no_entry() {
        let ranks = party(1, 0..4, grid(32, false));
        assert_eq!([3, 4].map(|count| resident(&ranks[..count], |at| ranks[at].wanted)), [96, 96]);
    }

    #[test]
    fn a_newcomer_gets_only_what_the_others_do_not_hold() {
        let mut entries = [party(1, 0..2, grid(100, false)), party(2, 2..4, grid(100, false))].concat();
        entries[..2].iter_mut().for_each(|entry| entry.held = entry.wanted);
        entries[3].held = grid(100, false).within(16).demand();
        assert_eq!(free_cap(&entries, (2, Demand::NONE), grid(100, false), BUDGET, fair_cap(&entries, BUDGET)), 16);
    }

    proptest! {
        #[test]
        fn in_whatever_order_they_ask_the_grids_that_can_wait_together_fit(
            parties in prop::collection::vec((prop::collection::btree_set(0..8u64, 2..=8), 1..129u32, any::<bool>()), 1..6),
            order in prop::collection::vec(any::<prop::sample::Index>(), 1..40),
        ) {
            let (mut entries, mut grids) = (vec![], vec![]);
            for (number, (streams, blocks, overlaps)) in (0..).zip(parties) {
                entries.extend(party(number, streams, grid(blocks, overlaps)));
                grids.resize(entries.len(), grid(blocks, overlaps));
            }
            let all = entries.clone();
            let mut asked: Vec<usize> = vec![];
            for own in order.iter().map(|index| index.index(all.len())) {
                asked.retain(|&other| other != own);
                asked.push(own);
                let present = Vec::from_iter(asked.iter().map(|&at| entries[at]));
                let cap = free_cap(&present, (asked.len() - 1, entries[own].held), grids[own], BUDGET, NO_CAP);
                entries[own].held = entries[own].held.with(grids[own].within(cap).demand());
            }
            // Each stream is late, or at a call of one of its entries.
            let mut random = fastrand::Rng::with_seed(all.len() as u64);
            for _ in 0..200 {
                let of = |stream| entries.iter().filter(move |entry| entry.stream == stream).map(Some);
                let calls = Vec::from_iter((0..8).map(|stream| random.choice(Vec::from_iter(of(stream).chain([None]))).flatten()));
                let mut is_held_up = Vec::from_iter(calls.iter().map(Option::is_none));
                for call in (0..8).flat_map(|_| calls.iter().flatten()) {
                    let is_elsewhere = |other: &Entry| calls[other.stream as usize].is_none_or(|it| it.party != call.party);
                    let holds_up = |other: &Entry| other.party == call.party && is_elsewhere(other) && is_held_up[other.stream as usize];
                    is_held_up[call.stream as usize] = all.iter().any(holds_up);
                }
                let waiting = calls.iter().flatten().filter(|call| is_held_up[call.stream as usize]);
                let blocks: u32 = waiting.map(|call| call.held.resident(true)).sum();
                // Each stream always has one block.
                prop_assert!(blocks <= BUDGET + 8, "{blocks} blocks wait at {calls:?}");
            }
        }
    }
}
