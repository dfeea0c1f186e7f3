//! The one place where an algorithm is chosen. Every rank must choose alike, so the choice rests only on the topology
//! and on what the ranks' calls prove equal.

use super::{Collective, Exchange, Kind, LowLatency, Op, Reduction, RmsNorm, Span, Topology};
use crate::{Error, Result};

/// One call.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Task<'a> {
    Collective(Collective<'a>),
    RmsNorm(RmsNorm),
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Algorithm {
    /// Fenced rounds, piece by piece. The CPU has no other.
    Pipelined,
    /// One round with no fence. It is one-shot, or two-shot if the plan has a second exchange.
    LowLatency(LowLatency),
    /// Only the two ranks of a pair know its lengths. So the short parts have a low-latency round, and the rest are
    /// pipelined.
    Uneven,
    /// The other ranks share the root's work.
    Relayed { root: usize },
    /// An all-reduce in the ranks' own buffers. Unless all of those turn out to lie in pools, it is staged: in this
    /// low-latency round, or else pipelined.
    InPools { input: Span, output: Span, staged: Option<LowLatency> },
    /// A one-shot round whose kernel also does the plan's norm.
    FusedNorm(LowLatency),
}

pub(crate) struct Plan {
    pub first: Exchange,
    /// The gathering half of a two-shot all-reduce.
    pub second: Option<Exchange>,
    pub algorithm: Algorithm,
    /// What follows the sum.
    pub norm: Option<RmsNorm>,
}

impl Plan {
    #[inline]
    pub fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        [&self.first].into_iter().chain(&self.second)
    }
}

/// It checks every argument.
#[inline]
pub(crate) fn select(topology: &Topology, rank: usize, task: &Task) -> Result<Plan> {
    let (size, two_shot_from) = (topology.size, topology.two_shot_from());
    let ((first, second), norm) = match task {
        Task::Collective(collective) => (collective.exchanges(rank, size, two_shot_from)?, None),
        Task::RmsNorm(norm) => (norm.exchanges(rank, size, two_shot_from)?, Some(*norm)),
    };
    if !topology.is_on_gpus && matches!(first.reduction, Some(Reduction { op: Op::PreMulSumBy(_), .. })) {
        return Err(Error::invalid("a factor in GPU memory needs a group on a GPU, and this one is on the CPU"));
    }
    let Some(longest) = first.longest else {
        let algorithm = if topology.low_latency_lanes > 0 { Algorithm::Uneven } else { Algorithm::Pipelined };
        return Ok(Plan { first, second, algorithm, norm });
    };
    let low_latency = || topology.low_latency(longest, 1 + usize::from(second.is_some()));
    let special = match *task {
        Task::RmsNorm(norm) => topology.low_latency_with_norm(norm.padded_bytes()).map(Algorithm::FusedNorm),
        // A pre-multiplied sum needs each rank's own factor.
        Task::Collective(Collective { kind: Kind::AllReduce, .. })
            if first.reduction.is_some_and(|sum| sum.is_scaled()) =>
        {
            None
        }
        Task::Collective(Collective { kind: Kind::AllReduce, inputs: &[input], outputs: &[output], .. }) => {
            let has_a_kernel = || second.is_some() && first.reduction.is_some_and(|sum| sum.is_float_sum(size));
            let in_pools = || Algorithm::InPools { input, output, staged: low_latency().filter(|_| has_a_kernel()) };
            topology.tries_pools(input.len).then(in_pools)
        }
        Task::Collective(Collective { kind: Kind::Broadcast | Kind::Reduce, root, .. }) => {
            topology.relays(longest).then_some(Algorithm::Relayed { root })
        }
        Task::Collective(_) => None,
    };
    let algorithm = special.or_else(|| low_latency().map(Algorithm::LowLatency)).unwrap_or(Algorithm::Pipelined);
    Ok(Plan { first, second, algorithm, norm })
}

#[cfg(test)]
mod tests {
    use super::super::topology::tests::topology;
    use super::*;
    use crate::DType;

    fn choice(topology: &Topology, kind: Kind, op: Op, len: usize) -> String {
        let spans = &[Span { address: 256, len }];
        let call = Collective { kind, dtype: DType::F32, op, root: 0, inputs: spans, outputs: spans };
        let plan = select(topology, 0, &Task::Collective(call)).unwrap();
        let name = format!("{:?}", plan.algorithm);
        format!("{} x{}", name.split([' ', '(']).next().unwrap(), plan.exchanges().count())
    }

    #[test]
    fn the_algorithm_follows_from_the_topology_and_the_size() {
        let (cpus, apart, in_turns) =
            (Topology::of_cpus(4), topology(&[1, 2, 3, 4], 0, false), topology(&[1; 4], 0, false));
        let pooled = Topology { has_pools: true, ..apart };
        for (topology, kind, op, len, expected) in [
            (cpus, Kind::AllReduce, Op::Sum, 4 << 10, "Pipelined x1"),
            (cpus, Kind::AllReduce, Op::Sum, 1 << 20, "Pipelined x2"),
            (cpus, Kind::Broadcast, Op::Sum, 64 << 20, "Pipelined x1"),
            (apart, Kind::AllReduce, Op::Sum, 4 << 10, "LowLatency x1"),
            (apart, Kind::AllReduce, Op::Sum, 1 << 20, "LowLatency x2"),
            (apart, Kind::AllReduce, Op::Sum, 64 << 20, "Pipelined x2"),
            (apart, Kind::Broadcast, Op::Sum, 64 << 20, "Relayed x1"),
            (in_turns, Kind::Broadcast, Op::Sum, 4 << 10, "Pipelined x1"),
            (pooled, Kind::AllReduce, Op::Sum, 4 << 10, "LowLatency x1"),
            (pooled, Kind::AllReduce, Op::Sum, 64 << 20, "InPools x2"),
            (pooled, Kind::AllReduce, Op::PreMulSum(0.5), 64 << 20, "Pipelined x2"),
        ] {
            assert_eq!(choice(&topology, kind, op, len), expected, "{kind:?} of {len} bytes on {topology:?}");
        }
    }
}
