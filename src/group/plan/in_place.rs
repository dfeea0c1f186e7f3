//! Who reads and writes what, in a call that works in the ranks' own buffers.

use std::array::from_fn;
use std::ops::Range;

use super::{Exchange, Kind, Parts, Span};

/// One rank's side. A span that is not used is empty.
pub(crate) struct InPlace {
    /// By peer: what that peer reads of this rank's memory, and what it writes.
    pub read: Parts,
    pub written: Parts,
    /// The same for this rank itself.
    pub source: Span,
    pub target: Span,
    /// Of every buffer, that this rank works on.
    pub range: Range<usize>,
    /// It copies each rank's source to its own part for that rank, and not to the targets.
    pub is_pairwise: bool,
}

impl InPlace {
    /// `whole` is the call as one exchange.
    pub fn new(kind: Kind, whole: &Exchange) -> Self {
        let (&Exchange { rank, size, sends, receives, root, .. }, none) = (whole, Parts::default());
        let (read, written, range) = match kind {
            // Each helper takes a share from the inputs to the outputs. So a root's link carries the buffer once.
            Kind::AllReduce | Kind::Broadcast | Kind::Reduce => {
                let (input, output) = (sends[root.unwrap_or(rank)], receives[root.unwrap_or(rank)]);
                let is_kept = kind == Kind::Broadcast && input == output;
                let all = Span { address: 0, len: whole.longest.unwrap_or(0) };
                let share = all.share(size - usize::from(root.is_some()));
                let own = all.cut((rank - usize::from(root.is_some_and(|root| root < rank))) * share, share);
                let range = own.address as usize..own.address as usize + if root == Some(rank) { 0 } else { own.len };
                ([input; _], if is_kept { none } else { [output; _] }, range)
            }
            // One load serves every receiver.
            Kind::AllGather | Kind::Gather => (
                from_fn(|peer| if peer == rank { whole.sends[root.unwrap_or(rank)] } else { Span::default() }),
                receives,
                0..whole.longest.unwrap_or(0),
            ),
            _ => (
                sends,
                from_fn(|peer| if peer == rank { receives[rank] } else { Span::default() }),
                0..receives[rank].len,
            ),
        };
        let is_pairwise =
            whole.reduction.is_none() && !matches!(kind, Kind::Broadcast | Kind::AllGather | Kind::Gather);
        let (source, mut target) = (read[rank], written[rank]);
        if whole.reduction.is_none() && source == target {
            target = Span::default();
        }
        Self { read, written, source, target, range, is_pairwise }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::Collective;
    use crate::{DType, Op};

    const PART: usize = 512;

    /// A byte of memory is a number here. Inputs start at 0, and outputs at `at`.
    fn outputs(kind: Kind, size: usize, root: usize, is_in_place: bool) -> Vec<Vec<usize>> {
        let (whole, at) = (size * PART, size * PART);
        let part_if = |is_part| if is_part { PART } else { whole };
        let inputs = &[Span { address: 0, len: part_if(matches!(kind, Kind::AllGather | Kind::Gather)) }];
        let outputs = &[Span { address: at as u64, len: part_if(matches!(kind, Kind::ReduceScatter | Kind::Scatter)) }];
        let call = Collective { kind, dtype: DType::U8, op: Op::Sum, root, inputs, outputs };
        let exchanges = Vec::from_iter((0..size).map(|rank| call.exchanges(rank, size, usize::MAX).unwrap().0));
        let sides = Vec::from_iter(exchanges.iter().map(|exchange| InPlace::new(kind, exchange)));
        let input = |rank: usize, span: Span, offset: usize| (span.address as usize + offset + 1) << (rank + 8);
        let mut found = vec![vec![0; whole]; size];
        let mut add =
            |rank: usize, span: Span, offset: usize, value| found[rank][span.address as usize - at + offset] += value;
        for (rank, peer) in (0..size).flat_map(|rank| (0..size).map(move |peer| (rank, peer))) {
            let (side, source, target) = (&sides[rank], sides[peer].read[rank], exchanges[rank].receives[peer]);
            if !is_in_place {
                (0..target.len)
                    .for_each(|offset| add(rank, target, offset, input(peer, exchanges[peer].sends[rank], offset)));
            } else if side.is_pairwise {
                (0..source.len).for_each(|offset| add(rank, target, offset, input(peer, source, offset)));
            } else {
                for owner in (0..size).filter(|&owner| source.len > 0 && sides[owner].written[rank].len > 0) {
                    side.range
                        .clone()
                        .for_each(|offset| add(owner, sides[owner].written[rank], offset, input(peer, source, offset)));
                }
            }
        }
        found
    }

    #[test]
    fn every_collective_gives_what_its_exchange_would() {
        use Kind::*;
        for kind in [AllReduce, Broadcast, Reduce, ReduceScatter, AllGather, Gather, Scatter, AllToAll] {
            for (size, root) in [(2, 0), (2, 1), (3, 1), (8, 7)] {
                assert!(outputs(kind, size, root, true) == outputs(kind, size, root, false), "{kind:?} of {size}");
            }
        }
    }
}
