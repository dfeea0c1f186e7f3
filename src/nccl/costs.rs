//! What each kind of call has taken in both libraries on one machine, and what follows for any other call.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use super::call::Translated;
use crate::group::Kind;

pub(super) const KINDS: [Kind; 6] =
    [Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter, Kind::Broadcast, Kind::Reduce, Kind::AllToAll];
/// Of a call's larger buffer.
pub(super) const LENGTHS: [usize; 11] =
    [4 << 10, 16 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10, 1 << 20, 2 << 20, 4 << 20, 8 << 20, LONGEST];
pub(super) const LONGEST: usize = 16 << 20;
/// A call must take less than this much of NCCL's time, so that noise never makes a program slower.
const LEAD: f32 = 0.9;
/// NCCL gains on us beyond the lengths that were timed.
const LONGER_HANDICAP: f32 = 1.15;

/// The slowest rank's µs. Ours is infinite if its result was not NCCL's, or NCCL has no such call.
#[derive(Debug, Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Cost {
    pub ours: f32,
    pub nccl: f32,
}

impl Cost {
    pub const UNCHECKED: Self = Self { ours: f32::INFINITY, nccl: 0.0 };
}

pub(super) type Row = [Cost; LENGTHS.len()];

#[derive(Debug, Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Costs(pub [Row; KINDS.len()]);

impl Costs {
    #[inline]
    fn row(&self, kind: Kind) -> &Row {
        &self.0[KINDS.iter().position(|&timed| timed == kind).expect("no other is translated")]
    }

    #[inline]
    pub fn is_checked(&self, kind: Kind) -> bool {
        self.row(kind).iter().all(|cost| cost.ours.is_finite())
    }

    #[inline]
    fn estimate(&self, kind: Kind, bytes: usize) -> Cost {
        let (row, above) = (self.row(kind), LENGTHS.partition_point(|&len| len < bytes));
        if above == LENGTHS.len() {
            let (last, times) = (row[above - 1], bytes as f32 / LONGEST as f32);
            return Cost { ours: last.ours * times * LONGER_HANDICAP, nccl: last.nccl * times };
        }
        let Some(below) = above.checked_sub(1) else { return row[0] };
        let share = (bytes - LENGTHS[below]) as f32 / (LENGTHS[above] - LENGTHS[below]) as f32;
        let between = |of: fn(Cost) -> f32| of(row[below]) + share * (of(row[above]) - of(row[below]));
        Cost { ours: between(|cost| cost.ours), nccl: between(|cost| cost.nccl) }
    }

    /// Whether those launches are faster than NCCL, which needs only one for all. Their kinds are checked.
    #[inline]
    pub fn favour<'a>(&self, launches: impl Iterator<Item = &'a [Translated]>) -> bool {
        let (mut ours, mut total, mut largest) = (0.0, 0, (0, KINDS[0]));
        for launch in launches {
            let (kind, bytes) = (launch[0].kind, launch.iter().map(|call| call.bytes).sum());
            (ours, total) = (ours + self.estimate(kind, bytes).ours, total + bytes);
            largest = if bytes > largest.0 { (bytes, kind) } else { largest };
        }
        ours < LEAD * self.estimate(largest.1, total).nccl
    }

    pub fn favour_any(&self) -> bool {
        let wins = |kind| self.row(kind).iter().any(|cost| cost.ours < LEAD * cost.nccl);
        KINDS.into_iter().any(|kind| self.is_checked(kind) && wins(kind))
    }

    /// `None` unless it is all that `Display` writes.
    pub fn parse(text: &str) -> Option<Self> {
        let (mut costs, mut lines) = (Self::zeroed(), text.lines().skip(1));
        for cost in costs.0.as_flattened_mut() {
            let mut times = lines.next()?.split(' ').skip(2).map(|us| us.parse().ok().filter(|us: &f32| *us >= 0.0));
            *cost = Cost { ours: times.next()??, nccl: times.next()?? };
        }
        (costs.to_string() == text).then_some(costs)
    }
}

impl fmt::Display for Costs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "call bytes warpring_us nccl_us")?;
        for (kind, row) in KINDS.iter().zip(&self.0) {
            for (len, Cost { ours, nccl }) in LENGTHS.iter().zip(row) {
                writeln!(f, "{} {len} {ours} {nccl}", kind.name())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::super::call::tests::call;
    use super::*;

    /// We start sooner and move less, and break even at 1 MiB.
    pub fn costs() -> Costs {
        let cost = |len| Cost { ours: 2.0 + len as f32 / 1e4, nccl: 10.0 + len as f32 * 1.036 / 1e4 };
        Costs([LENGTHS.map(cost); _])
    }

    fn favours(kind: Kind, counts: &[usize]) -> bool {
        let calls = Vec::from_iter(counts.iter().map(|&count| call(kind, count).translate(0, 2).unwrap()));
        costs().favour(calls.chunk_by(Translated::coalesces_with))
    }

    #[test]
    fn a_call_is_served_up_to_where_the_lead_ends() {
        let found = [1, 3000, 250_000, 270_000, 1 << 22, 1 << 28].map(|count| favours(Kind::AllReduce, &[count]));
        assert_eq!(found, [true, true, true, false, false, false]);
    }

    #[test]
    fn a_group_counts_its_launches_and_its_bytes() {
        assert!(favours(Kind::AllReduce, &[100; 64]) && !favours(Kind::AllReduce, &[100_000; 64]));
        assert!(favours(Kind::Broadcast, &[100; 3]) && !favours(Kind::Broadcast, &[100; 8]));
    }

    #[test]
    fn its_text_gives_it_back_and_no_part_of_that_does() {
        let mut costs = costs();
        costs.0[3][4] = Cost::UNCHECKED;
        let text = costs.to_string();
        assert!(Costs::parse(&text) == Some(costs) && !costs.is_checked(KINDS[3]) && costs.is_checked(KINDS[2]));
        assert_eq!((0..text.len()).find(|&len| Costs::parse(&text[..len]).is_some()), None);
    }
}
