//! What the large collectives put on each GPU's link, counted from the steps that the ranks would launch.

use super::topology::tests::topology;
use super::{Algorithm, Collective, Exchange, Kind, Op, Relay, Span, Task, Topology, select};
use crate::DType;

const KINDS: [Kind; 8] = {
    use Kind::*;
    [AllReduce, ReduceScatter, AllGather, AllToAll, Broadcast, Reduce, Gather, Scatter]
};

/// `len` is the call's larger buffer.
fn steps(topology: &Topology, kind: Kind, rank: usize, root: usize, len: usize) -> Vec<Exchange> {
    let part_if = |is_part| if is_part { len / topology.size } else { len };
    let inputs = &[Span { address: 1 << 40, len: part_if(matches!(kind, Kind::AllGather | Kind::Gather)) }];
    let outputs = &[Span { address: 2 << 40, len: part_if(matches!(kind, Kind::ReduceScatter | Kind::Scatter)) }];
    let call = Collective { kind, dtype: DType::BF16, op: Op::Sum, root, inputs, outputs };
    let plan = select(topology, rank, &Task::Collective(call)).unwrap();
    match plan.algorithm {
        Algorithm::Relayed { root } => Relay::new(&plan.first, root, 3 << 40).steps().collect(),
        _ => plan.exchanges().copied().collect(),
    }
}

/// What the busiest link must carry one way, whatever the algorithm, if no switch adds or copies.
fn least(kind: Kind, size: usize, len: usize) -> usize {
    match kind {
        Kind::AllReduce => 2 * (size - 1) * len / size,
        Kind::Broadcast | Kind::Reduce => len,
        _ => (size - 1) * len / size,
    }
}

/// The bytes that the busiest link carries one way in each step.
fn busiest(ranks: &[Vec<Exchange>]) -> impl Iterator<Item = usize> {
    let load = |step: &Exchange| {
        let total = |parts: &[Span]| step.peers().map(|peer| parts[peer].len).sum::<usize>();
        total(&step.sends).max(total(&step.receives))
    };
    (0..ranks[0].len()).map(move |index| ranks.iter().map(|steps| load(&steps[index])).max().unwrap())
}

/// A step lasts as long as its busiest link, so their sum bounds each link's own total too.
#[test]
fn no_link_carries_much_more_than_the_collective_needs() {
    for size in 2..=8 {
        let topology = topology(&Vec::from_iter(0..size as u8), 0, false);
        for (kind, about) in
            KINDS.into_iter().flat_map(|kind| [8 << 20, 17_000_001, 128 << 20, 2 << 30].map(|len| (kind, len)))
        {
            let (len, root) = (usize::next_multiple_of(about, 2 * size), about % size);
            let ranks: Vec<_> = (0..size).map(|rank| steps(&topology, kind, rank, root, len)).collect();
            let ratio = busiest(&ranks).sum::<usize>() as f64 / least(kind, size, len) as f64;
            assert!((0.999..=1.15).contains(&ratio), "{size} ranks, {kind:?} of {len} bytes: {ratio}");
        }
    }
}
