//! Sending rows to their experts and summing what comes back: the checks, and the plans.

use smallvec::SmallVec;

use super::{
    Algorithm, Call, Collective, Exchange, Kind, LOW_LATENCY_SLOT, LowLatency, Plan, STRIP, Span, Switch, TableLayout,
    Task, Topology, Transport, UNIT, WARP, Way, mix, select,
};
use crate::{DType, Error, Result};

/// `MOST_SHARED_TABLE` in cuda/kernels/collective/expert_round.cuh.
const MOST_SHARED_TABLE: usize = 4096;
/// What a warp moves of a row at once in a pipeline. In a low-latency round that is a strip.
pub(crate) const STRETCH: usize = 4 * STRIP;
/// Of all peers' rows. From here on, ranks that share a GPU lose more by emptying low-latency slots than by fences.
const PIPELINED_FROM: usize = 2 << 20;
/// A call's word has 24 bits for it.
const MOST_WIDTH: usize = (1 << 24) - 1;
/// The kernels count a rank's stretches in 32 bits.
const MOST_BYTES: usize = 1 << 42;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Step {
    Route,
    Dispatch,
    RouteAndDispatch,
    Combine,
}

impl Step {
    pub(super) const NAMES: [&str; 4] = ["route", "dispatch", "route and dispatch", "combine"];

    pub(crate) fn routes(self) -> bool {
        matches!(self, Self::Route | Self::RouteAndDispatch)
    }
}

/// This rank's own rows, or those that have their places at its experts.
#[derive(Debug, Clone, Copy, Default)]
#[allow(missing_docs)]
pub struct Side {
    pub count: usize,
    pub rows: Span,
    /// Only a dispatch has them.
    pub scales: Span,
    /// An `f32` for each pick.
    pub weights: Span,
    /// An own side's are the `i32`s or `i64`s that are routed. The other's are `i64`s, which a flat dispatch may write.
    pub picks: Span,
}

/// One call.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Experts {
    pub switch: Switch,
    pub step: Step,
    pub table: Span,
    pub dtype: DType,
    pub width: usize,
    /// Of one row.
    pub scale_bytes: usize,
    pub has_weights: bool,
    pub own: Side,
    pub placed: Side,
    /// A dispatch zeroes the rows after the last that arrives.
    pub clears: bool,
}

/// A call that has been checked.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Switching {
    pub call: Experts,
    pub layout: TableLayout,
}

impl Experts {
    /// With no rows yet.
    pub fn new(switch: Switch, step: Step, table: Span) -> Self {
        let (width, scale_bytes, has_weights, own, placed, clears) = Default::default();
        Self { switch, step, table, dtype: DType::U8, width, scale_bytes, has_weights, own, placed, clears }
    }

    pub(crate) fn invalid(step: Step, reason: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{}: {reason}", Step::NAMES[step as usize]))
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.width * self.dtype.size()
    }

    /// Where in a row's units its scales start, where its weights do, and where those end.
    pub(crate) fn unit_marks(&self) -> [usize; 3] {
        let scales = self.row_bytes().div_ceil(UNIT);
        let weights = scales + self.scale_bytes.div_ceil(UNIT);
        [scales, weights, weights + usize::from(self.has_weights) * self.switch.picks]
    }

    /// What that many rows of one rank take on their way.
    pub(crate) fn bytes_of(&self, rows: usize) -> usize {
        rows.saturating_mul(self.unit_marks()[2]).saturating_mul(UNIT)
    }

    /// As `unit_marks`, for a GPU, whose warps take `stretch` bytes or a weight for each thread.
    pub(crate) fn stretch_marks(&self, stretch: usize) -> [usize; 3] {
        let scales = self.row_bytes().div_ceil(stretch);
        let weights = scales + self.scale_bytes.div_ceil(stretch);
        [scales, weights, weights + usize::from(self.has_weights) * self.switch.picks.div_ceil(WARP)]
    }

    /// What the most rows of one rank take in a GPU's slots.
    fn bytes_in(&self, stretch: usize) -> usize {
        self.switch.most_rows.saturating_mul(self.stretch_marks(stretch)[2]).saturating_mul(stretch)
    }

    pub(crate) fn has_wide_picks(&self) -> bool {
        self.own.picks.len == 8 * self.own.count * self.switch.picks
    }

    fn check(&self, layout: &TableLayout) -> Result<(), String> {
        let Self { switch, step, dtype, own, placed, .. } = *self;
        if own.count > switch.most_rows {
            return Err(format!("there are {} rows, and the switch was made for {}", own.count, switch.most_rows));
        }
        if self.width.max(self.scale_bytes) > MOST_WIDTH || self.bytes_in(STRETCH) > MOST_BYTES {
            return Err(format!("{} rows of {} {dtype} are too large", switch.most_rows, self.width));
        }
        if placed.count > i32::MAX as usize {
            return Err(format!("there is room for {} rows, which is more than can be counted", placed.count));
        }
        let is_combine = step == Step::Combine;
        if is_combine && !matches!(dtype, DType::BF16 | DType::F16 | DType::F32) {
            return Err(format!("the dtype must be bf16, f16 or f32, not {dtype}"));
        }
        let weights = usize::from(self.has_weights);
        let (own_picks, placed_picks) = (own.count * switch.picks, placed.count * switch.picks / layout.places_of_row);
        let (routed, id_bytes) = (usize::from(step.routes()) * own_picks, if self.has_wide_picks() { 8 } else { 4 });
        let has_placed_picks = placed.picks.len > 0 && self.has_weights && !is_combine && switch.alignment.is_none();
        let scale_bytes = usize::from(!is_combine) * self.scale_bytes;
        // Each with the items that it must have, their size, and whether it is written.
        let spans = [
            ("the table", self.table, layout.len, 4, step.routes()),
            ("the picks", own.picks, routed, id_bytes, false),
            ("the rows", own.rows, own.count * self.width, dtype.size(), is_combine),
            ("the scales", own.scales, own.count * scale_bytes, 1, false),
            ("the weights", own.weights, own_picks * weights, 4, is_combine),
            ("the experts' rows", placed.rows, placed.count * self.width, dtype.size(), !is_combine),
            ("the experts' scales", placed.scales, placed.count * scale_bytes, 1, true),
            ("the experts' weights", placed.weights, placed_picks * weights, 4, !is_combine),
            ("the experts' picks", placed.picks, placed_picks * usize::from(has_placed_picks), 8, true),
        ];
        for (at, &(what, span, count, item, is_written)) in spans.iter().enumerate() {
            if span.len != count * item {
                return Err(format!(
                    "{what} must have {count} items of {item} bytes, and there are {} bytes",
                    span.len
                ));
            }
            if span.len > 0 && !span.address.is_multiple_of(item as u64) {
                return Err(format!("{what} must be aligned to {item} bytes"));
            }
            if let Some((other, ..)) = spans[..at].iter().find(|it| (is_written || it.4) && it.1.overlaps(span)) {
                return Err(format!("{other} and {what} overlap"));
            }
        }
        Ok(())
    }

    fn word(&self) -> Call {
        let Switch { experts, picks, most_rows, alignment } = self.switch;
        let sizes = [experts, picks, most_rows, alignment.unwrap_or(0), self.scale_bytes, self.has_weights.into()];
        Call::experts(self.step, self.dtype, self.width, sizes.iter().fold(0, |hash, &size| mix(hash ^ size as u64)))
    }
}

impl Switching {
    /// Whether rows move, and not only their picks.
    pub fn moves_rows(&self) -> bool {
        self.call.step != Step::Route
    }

    /// Whether every row and every row of scales is whole aligned units.
    pub fn is_aligned(&self) -> bool {
        let Experts { own, placed, scale_bytes, .. } = self.call;
        let spans = [own.rows, own.scales, placed.rows, placed.scales].into_iter().filter(|span| span.len > 0);
        spans.fold(self.call.row_bytes() | scale_bytes, |bits, span| bits | span.address as usize).is_multiple_of(UNIT)
    }

    /// The round that can take all of it, if there is one.
    fn round(&self, topology: &Topology) -> Option<LowLatency> {
        let (bytes, routes) = (self.call.bytes_in(STRIP), self.call.step.routes());
        let id_strips = usize::from(routes) * (2 * self.layout.ids_stride).div_ceil(STRIP);
        let shape = topology.low_latency_for_rows(bytes)?;
        let fits = bytes.div_ceil(STRIP).div_ceil(shape.blocks) + id_strips <= LOW_LATENCY_SLOT / STRIP;
        let is_placed_inside = self.layout.tallies_at <= MOST_SHARED_TABLE && id_strips * WARP <= super::MOST_THREADS;
        // The movers place every rank's rows, and further warps exchange the ids meanwhile.
        let Switch { most_rows, picks, .. } = self.call.switch;
        let placers = (topology.size * most_rows * picks).next_multiple_of(WARP);
        let movers = (shape.movers + id_strips * WARP).max(usize::from(routes) * placers).min(super::MOST_THREADS);
        (fits && picks <= WARP && (!routes || is_placed_inside)).then_some(LowLatency { movers, ..shape })
    }

    /// `None` for a routing and a dispatch that cannot be one call.
    fn plan(self, topology: &Topology, rank: usize) -> Result<Option<Plan>> {
        let (Experts { step, own, table, .. }, size) = (self.call, topology.size);
        let (call, bytes) = (self.call.word(), self.call.bytes_in(STRIP));
        let kind = if step == Step::Combine { Kind::ReduceScatter } else { Kind::AllGather };
        let way = topology.tuned_way(kind, bytes * size).unwrap_or_else(|| topology.usual_way(kind, bytes * size));
        let is_bulky = topology.is_on_one_gpu && (size - 1) * bytes > PIPELINED_FROM;
        let is_quick = step == Step::Route || way.transport == Transport::LowLatency && !is_bulky;
        let round = self.round(topology).filter(|_| is_quick);
        let bytes = if round.is_some() { bytes } else { self.call.bytes_in(STRETCH) };
        let parts = std::array::from_fn(|peer| Span { address: 0, len: if peer < size { bytes } else { 0 } });
        let named = |exchange| Exchange { calls: [call; _], expected: [call; _], ..exchange };
        let (barrier, _) = Collective::BARRIER.exchanges(rank, size, usize::MAX)?;
        let has_one_payload = kind == Kind::AllGather;
        let first = named(Exchange { sends: parts, receives: parts, longest: Some(bytes), has_one_payload, ..barrier });
        let plan = |algorithm, way: Way| {
            let bytes = own.rows.len;
            Plan { first, second: None, algorithm, way, in_pools: None, norm: None, experts: Some(self), call, bytes }
        };
        Ok(Some(match (round, step) {
            (Some(shape), _) => plan(Algorithm::Switched(shape), way),
            (None, Step::RouteAndDispatch) => return Ok(None),
            (None, Step::Route) => {
                let of_rank = 2 * self.layout.ids_stride;
                let all = table.cut(4 * self.layout.ids_at, size * of_rank);
                let (inputs, outputs) = (&[all.cut(rank * of_rank, of_rank)], &[all]);
                let gather = Task::Collective(Collective { kind, inputs, outputs, ..Collective::BARRIER });
                let gather = select(&Topology { has_pools: false, can_copy: false, ..*topology }, rank, &gather)?;
                Plan { first: named(gather.first), ..plan(gather.algorithm, gather.way) }
            }
            _ if way.is_pipelined() => plan(Algorithm::Pipelined, way),
            _ => plan(Algorithm::Pipelined, topology.bulk_way(kind, bytes * size, false)),
        }))
    }
}

/// It checks every argument. The choice rests on the switch's bound, since no CPU learns another rank's rows.
pub(crate) fn select_experts(topology: &Topology, rank: usize, call: &Experts) -> Result<SmallVec<[Plan; 1]>> {
    let layout = call.switch.layout(topology.size)?;
    call.check(&layout).map_err(|reason| Experts::invalid(call.step, reason))?;
    let plan_of = |call| Switching { call, layout }.plan(topology, rank);
    if let Some(plan) = plan_of(*call)? {
        return Ok(SmallVec::from_buf([plan]));
    }
    let own = Side { count: call.own.count, picks: call.own.picks, ..Side::default() };
    let halves = [
        Experts { own, ..Experts::new(call.switch, Step::Route, call.table) },
        Experts { step: Step::Dispatch, ..*call },
    ];
    halves.into_iter().filter_map(|half| plan_of(half).transpose()).collect()
}

#[cfg(test)]
mod tests {
    use super::super::topology::tests::topology;
    use super::*;

    /// The plans for rows of 7,168 bf16 that each pick 8 of 256 experts.
    fn plans(topology: &Topology, most_rows: usize) -> Vec<String> {
        let switch = Switch::flat(256, 8, most_rows);
        let table = Span { address: 256, len: 4 * switch.table_len(topology.size).unwrap() };
        let empty = Experts::new(switch, Step::RouteAndDispatch, table);
        let call = Experts { dtype: DType::BF16, width: 7168, has_weights: true, ..empty };
        let name = |plan: &Plan| {
            let algorithm = format!("{:?}", plan.algorithm);
            format!("{:?} {}", plan.experts.unwrap().call.step, algorithm.split('(').next().unwrap())
        };
        select_experts(topology, 0, &call).unwrap().iter().map(name).collect()
    }

    #[test]
    fn a_small_dispatch_routes_in_its_own_kernel() {
        for (size, most_rows) in [(2, 1), (2, 128), (4, 32), (8, 1), (8, 16)] {
            assert_eq!(plans(&topology(&vec![1; size], 1, false), most_rows), ["RouteAndDispatch Switched"]);
        }
        for (size, most_rows) in [(4, 128), (8, 32)] {
            assert_eq!(plans(&topology(&vec![1; size], 1, false), most_rows), ["Route Switched", "Dispatch Pipelined"]);
        }
        assert_eq!(plans(&topology(&[1; 4], 1, false), 4096), ["Route LowLatency", "Dispatch Pipelined"]);
        assert_eq!(plans(&topology(&[1; 4], 0, false), 1), ["Route Pipelined", "Dispatch Pipelined"]);
    }
}
