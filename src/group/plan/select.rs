//! The one place where an algorithm is chosen. Every rank must choose alike, so the choice rests only on the topology
//! and on what the ranks' calls prove equal.

use super::{
    Call, Collective, Exchange, Kind, LowLatency, Op, Reduction, RmsNorm, Span, Switching, TUNED_LENGTHS, Topology,
    Transport, Way,
};
use crate::{Error, Result};

const MEDIUM: usize = 2 << 20;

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
    Uneven(Bands),
    /// The copy engines move the pieces.
    Copied,
    /// The other ranks share the root's work.
    Relayed {
        root: usize,
    },
    /// A one-shot round whose kernel also does the plan's norm.
    FusedNorm(LowLatency),
    /// A round that takes all of the plan's call for experts.
    Switched(LowLatency),
}

/// Where only the two ranks of a pair know its lengths, each part goes by its own. A band has the parts up to its length.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Bands {
    /// For a low-latency round, in which every pair meets.
    pub short: Option<usize>,
    pub medium: Option<Medium>,
    /// For the plan's way. The copy engines move the rest.
    pub long: usize,
}

/// A pipeline of smaller pieces.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Medium {
    pub up_to: usize,
    /// The part that its pieces are cut for.
    pub usual: usize,
    pub way: Way,
}

pub(crate) struct Plan {
    pub first: Exchange,
    /// The gathering half of a two-shot all-reduce.
    pub second: Option<Exchange>,
    pub algorithm: Algorithm,
    pub way: Way,
    /// The kind of a call that works in the ranks' own buffers, if all of those turn out to lie in pools.
    pub in_pools: Option<Kind>,
    /// What follows the sum.
    pub norm: Option<RmsNorm>,
    /// The exchange then gathers its ids, or has only the lengths of its rows.
    pub experts: Option<Switching>,
    /// How the log has it.
    pub call: Call,
    /// Of its larger buffer.
    pub bytes: usize,
}

impl Plan {
    #[inline]
    pub fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        [&self.first].into_iter().chain(&self.second)
    }

    /// The call as one exchange.
    pub fn whole(&self) -> Exchange {
        let Some(gather) = &self.second else { return self.first };
        let len = gather.receives.iter().map(|part| part.len).sum();
        let [sends, receives] = [self.first.sends[0], gather.receives[0]].map(|first| [Span { len, ..first }; _]);
        Exchange { sends, receives, longest: Some(len), ..self.first }
    }
}

impl Task<'_> {
    /// The kind that it moves as, and the length of its larger buffer, where every rank knows that.
    #[inline]
    fn extent(&self, size: usize) -> (Kind, usize) {
        let Self::Collective(Collective { kind, inputs, outputs, .. }) = *self else {
            return (Kind::AllReduce, self.norm().map_or(0, |norm| norm.input.len));
        };
        let len_of = |spans: &[Span]| spans.first().map_or(0, |span| span.len);
        let len = match kind {
            Kind::AllReduce | Kind::Reduce => len_of(inputs),
            Kind::Broadcast => len_of(outputs),
            Kind::AllGather | Kind::Gather => len_of(inputs).saturating_mul(size),
            Kind::ReduceScatter | Kind::Scatter => len_of(outputs).saturating_mul(size),
            _ => 0,
        };
        (kind, len)
    }

    #[inline]
    fn norm(&self) -> Option<RmsNorm> {
        if let Self::RmsNorm(norm) = self { Some(*norm) } else { None }
    }
}

/// It checks every argument.
#[inline]
pub(crate) fn select(topology: &Topology, rank: usize, task: &Task) -> Result<Plan> {
    let (kind, len) = task.extent(topology.size);
    select_by(topology, rank, task, topology.tuned_way(kind, len).unwrap_or_else(|| topology.usual_way(kind, len)))
}

/// The plan has another way if the call cannot go that one.
#[inline]
pub(crate) fn select_by(topology: &Topology, rank: usize, task: &Task, way: Way) -> Result<Plan> {
    let (size, norm, (kind, len)) = (topology.size, task.norm(), task.extent(topology.size));
    let two_shot_from = if way.shares_work { 0 } else { usize::MAX };
    let (mut first, second) = match task {
        Task::Collective(collective) => collective.exchanges(rank, size, two_shot_from)?,
        Task::RmsNorm(norm) => norm.exchanges(rank, size, two_shot_from)?,
    };
    if !topology.is_on_gpus && matches!(first.reduction, Some(Reduction { op: Op::PreMulSumBy(_), .. })) {
        return Err(Error::invalid("a factor in GPU memory needs a group on a GPU, and this one is on the CPU"));
    }
    // A pre-multiplied sum needs each rank's own factor as it sends.
    let is_scaled = first.reduction.is_some_and(|sum| sum.is_scaled());
    let may_copy = topology.can_copy && !is_scaled;
    let Some(longest) = first.longest else {
        let bytes = [first.sends, first.receives].map(|parts| parts[..size].iter().map(|part| part.len).sum::<usize>());
        let bytes = bytes[0].max(bytes[1]);
        // An empty part's call has no type.
        let call =
            first.calls.into_iter().chain(first.expected).max_by_key(|call| call.0).unwrap_or_default().with_len(bytes);
        let (algorithm, way) = uneven(topology, &mut first, may_copy);
        let is_copied = matches!(algorithm, Algorithm::Uneven(Bands { long: ..usize::MAX, .. }));
        let in_pools = (topology.has_pools && size > 1 && !is_scaled && !is_copied && !kind.reduces()).then_some(kind);
        return Ok(Plan { first, second, algorithm, way, in_pools, norm, experts: None, call, bytes });
    };
    let is_small = way.transport == Transport::LowLatency;
    let fused = norm
        .and_then(|norm| topology.low_latency_with_norm(norm.padded_bytes()))
        .filter(|_| is_small || !topology.through_host);
    let low_latency = topology.low_latency(longest, 1 + usize::from(second.is_some())).filter(|_| is_small);
    let algorithm = match (fused, low_latency, way.transport, first.root) {
        (Some(shape), ..) => Algorithm::FusedNorm(shape),
        (_, Some(shape), ..) => Algorithm::LowLatency(shape),
        (_, _, Transport::Copied, _) if may_copy => Algorithm::Copied,
        (_, _, Transport::LowLatency | Transport::Copied, _) => {
            return select_by(topology, rank, task, topology.bulk_way(kind, len, may_copy));
        }
        (.., Some(root)) if way.shares_work && matches!(kind, Kind::Broadcast | Kind::Reduce) => {
            Algorithm::Relayed { root }
        }
        _ => Algorithm::Pipelined,
    };
    // No kernel could call queued copies off.
    let may_be_direct = norm.is_none() && !is_scaled && !matches!(algorithm, Algorithm::Copied);
    let in_pools = (may_be_direct && topology.tries_pools(kind, len, low_latency.is_some())).then_some(kind);
    let has_a_kernel = || second.is_some() && first.reduction.is_some_and(|sum| sum.is_float_sum(size));
    if in_pools.is_some() && low_latency.is_some() && !has_a_kernel() {
        return select_by(topology, rank, task, topology.bulk_way(kind, len, false));
    }
    Ok(Plan { call: first.calls[rank], bytes: len, first, second, algorithm, way, in_pools, norm, experts: None })
}

/// Each pair moves its parts as an all-to-all would that had only such parts.
fn uneven(topology: &Topology, exchange: &mut Exchange, may_copy: bool) -> (Algorithm, Way) {
    let (kind, size) = (Kind::AllToAll, topology.size);
    let ways = TUNED_LENGTHS
        .map(|len| (len / size, topology.tuned_way(kind, len).unwrap_or_else(|| topology.usual_way(kind, len))));
    let pipelined = ways
        .iter()
        .rev()
        .map(|&(_, way)| way)
        .find(|way| way.is_pipelined())
        .unwrap_or(Way::by(Transport::Pushed, false));
    if topology.low_latency_lanes == 0 {
        return (Algorithm::Pipelined, pipelined);
    }
    let small = ways.iter().take_while(|(_, way)| way.transport == Transport::LowLatency).last();
    let short = small.map(|&(len, _)| len.min(topology.uneven_capacity())).or((!topology.through_host).then_some(0));
    let copied = ways.iter().rev().take_while(|(_, way)| may_copy && way.transport == Transport::Copied).count();
    let long = if copied > 0 { ways[ways.len() - copied - 1].0 } else { usize::MAX };
    // A pipeline through the host is quick only if each lane has a few pieces.
    let medium = |tuned_for: usize, up_to: usize, usual: usize| {
        let way = topology.tuned_way(kind, tuned_for).filter(|way| topology.through_host && way.is_pipelined())?;
        Some(Medium { up_to: long.min(up_to), usual, way })
    };
    // Two ranks that swap long parts of one length skip the round for short ones, and cut their pieces to fit.
    let peer = exchange.peers().next().filter(|_| size == 2 && topology.through_host);
    let swapped = peer.map(|peer| (peer, exchange.sends[peer].len));
    let bands = match swapped.filter(|&(peer, len)| len > short.unwrap_or(0) && len == exchange.receives[peer].len) {
        Some((peer, len)) => {
            // A peer that disagrees on either length cuts its pieces otherwise, so neither may accept the other's.
            exchange.calls[peer] = exchange.calls[peer].each_way();
            exchange.expected[peer] = exchange.expected[peer].each_way();
            Bands { short: None, medium: medium(2 * len, len, len), long }
        }
        None => Bands { short, medium: medium(MEDIUM / 2, MEDIUM / size, MEDIUM / size / 4), long },
    };
    (Algorithm::Uneven(bands), pipelined)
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
        let name = if plan.in_pools.is_some() { "InPools" } else { name.split([' ', '(']).next().unwrap() };
        format!("{name} x{}", plan.exchanges().count())
    }

    #[test]
    fn two_ranks_accept_each_other_s_parts_only_if_they_cut_them_alike() {
        let mut tuned = topology(&[1, 2], 0, true);
        tuned.choose(Kind::AllToAll, 4 << 10, Way::by(Transport::LowLatency, false));
        tuned.choose(Kind::AllToAll, 8 << 10, Way::by(Transport::Pushed, false));
        let plan = |rank: usize, (sends, receives)| {
            let side = |address, len| [0, 1].map(|peer| Span { address, len: if peer == rank { 0 } else { len } });
            let (inputs, outputs) = (&side(1 << 30, sends), &side(2 << 30, receives));
            let call = Collective { kind: Kind::AllToAll, inputs, outputs, ..Collective::BARRIER };
            select(&tuned, rank, &Task::Collective(call)).unwrap()
        };
        let lengths = [0, 10, 3000, 100 << 10, 200 << 10];
        let pairs = || lengths.into_iter().flat_map(|sends| lengths.map(|receives| (sends, receives)));
        for (own, other) in pairs().flat_map(|own| pairs().map(move |other| (own, other))) {
            let (ours, theirs) = (plan(0, own), plan(1, other));
            let accepts = ours.first.expected[1] == theirs.first.calls[0];
            assert!(accepts || own != (other.1, other.0), "{own:?} refuses its match");
            assert!(
                !accepts || format!("{:?}", ours.algorithm) == format!("{:?}", theirs.algorithm),
                "{own:?}, {other:?}"
            );
        }
        assert_eq!(plan(0, (3000, 3000)).first.calls[1].to_string(), "all_to_all of 3000 u8 each way");
    }

    #[test]
    fn the_algorithm_follows_from_the_topology_and_the_size() {
        let (cpus, apart, in_turns) =
            (Topology::of_cpus(4), topology(&[1, 2, 3, 4], 0, false), topology(&[1; 4], 0, false));
        let (pooled, unlinked) = (Topology { has_pools: true, ..apart }, topology(&[1, 2, 3, 4], 0, true));
        let mut tuned = apart;
        tuned.choices[0][9] = Some(Way::by(Transport::Copied, true));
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
            (pooled, Kind::Broadcast, Op::Sum, 64 << 20, "InPools x1"),
            (unlinked, Kind::AllReduce, Op::Sum, 64 << 20, "Copied x2"),
            (unlinked, Kind::AllReduce, Op::PreMulSum(0.5), 64 << 20, "Pipelined x2"),
            (tuned, Kind::AllReduce, Op::Sum, 1 << 20, "LowLatency x2"),
            (tuned, Kind::AllReduce, Op::Sum, 2 << 20, "Copied x2"),
            (pooled, Kind::AllReduce, Op::PreMulSum(0.5), 64 << 20, "Pipelined x2"),
        ] {
            assert_eq!(choice(&topology, kind, op, len), expected, "{kind:?} of {len} bytes on {topology:?}");
        }
    }
}
