//! The kernels' parameters, as cuda/kernels/collective/ declares them.

use bytemuck::{Pod, Zeroable};

use crate::RawBuffer;
use crate::group::MOST_RANKS;
use crate::group::plan::{Entry, Exchange, Experts, MOST_LISTED, Op, RmsNorm, Span, Switching, WARP};

pub(super) const SEND: u32 = 1;
pub(super) const RECEIVE: u32 = 2;
const GATHER: u32 = 4;
pub(super) const UNLESS_DIRECT: u32 = 8;
pub(super) const BEGINS: u32 = 16;
pub(super) const SUMS_ONLY: u32 = 32;
pub(super) const LOCAL: u32 = 64;
pub(super) const CLOSES: u32 = 128;
pub(super) const IN_TURNS: u32 = 256;
pub(super) const ARRIVES: u32 = 512;
pub(super) const DISCARDS: u32 = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PeerPart {
    pub outbound: u64,
    pub slots_out: u32,
    pub slots_in: u32,
    pub source: u64,
    pub target: u64,
    pub sends: u64,
    pub receives: u64,
    pub call: u64,
    pub expected: u64,
}

/// `Exchange` in the kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Arguments {
    pub state: u64,
    pub page: u64,
    pub inbox: u64,
    pub timeout_ns: u64,
    pub first_piece: u64,
    pub end_piece: u64,
    pub factor: f64,
    pub piece_bytes: u32,
    pub slot_stride: u32,
    pub row_bytes: u32,
    pub low_latency_at: u32,
    pub rank: u32,
    pub size: u32,
    pub all_peers: u32,
    pub op: u32,
    pub dtype: u32,
    pub item_bytes: u32,
    pub steps: u32,
    pub overlaps: u32,
    pub hold: u32,
    pub outbox_stride: u32,
    pub compares: u32,
    pub has_one_source: u32,
    pub reduces: u32,
    pub movers: u32,
    pub first_lane: u32,
    pub lanes: u32,
    pub peers: [PeerPart; MOST_RANKS],
    pub failures: u64,
    pub factor_at: u64,
    pub factor_dtype: u32,
    pub ticket: u32,
    pub call: u64,
    pub bytes: u64,
}

impl Arguments {
    /// Adds the second half of a two-shot all-reduce.
    #[inline]
    pub fn gather_into(&mut self, targets: &[Span]) {
        self.steps |= GATHER;
        for (peer, &target) in self.peers.iter_mut().zip(targets) {
            (peer.target, peer.receives) = (target.address, target.len as u64);
        }
    }

    /// Fills in what moves and how it combines.
    #[inline]
    pub fn describe(&mut self, exchange: &Exchange) {
        for (rank, peer) in self.peers[..exchange.size].iter_mut().enumerate() {
            let (source, target) = (exchange.sends[rank], exchange.receives[rank]);
            (peer.source, peer.sends, peer.call) = (source.address, source.len as u64, exchange.calls[rank].0);
            (peer.target, peer.receives, peer.expected) =
                (target.address, target.len as u64, exchange.expected[rank].0);
        }
        self.has_one_source = exchange.has_one_source().into();
        if let Some(reduction) = exchange.reduction {
            self.reduces = 1;
            (self.op, self.dtype) = (reduction.op.code().into(), reduction.dtype as u32);
            let mean = if reduction.op == Op::Average { 1.0 / exchange.size as f64 } else { 1.0 };
            (self.item_bytes, self.factor) = (reduction.dtype.size() as u32, reduction.factor().unwrap_or(mean));
            if let Op::PreMulSumBy(RawBuffer { address, dtype: Some(dtype), .. }) = reduction.op {
                (self.factor_at, self.factor_dtype) = (address, dtype as u32);
            }
        }
    }
}

/// `List` in the kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct List {
    pub count: u64,
    pub entries: [Entry; MOST_LISTED],
}

/// `Norm` in the kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct NormArguments {
    input: u64,
    output: u64,
    residual: u64,
    weight: u64,
    squares: u64,
    pub rows: u64,
    row_bytes: u64,
    pub strips: u32,
    dtype: u32,
    eps: f32,
    per_value: f32,
}

impl NormArguments {
    pub fn new(norm: &RmsNorm, squares: u64) -> Self {
        Self {
            input: norm.input.address,
            output: norm.output.address,
            residual: norm.residual.address,
            weight: norm.weight.address,
            squares,
            rows: norm.rows() as u64,
            row_bytes: norm.weight.len as u64,
            strips: norm.strips() as u32,
            dtype: norm.dtype as u32,
            eps: norm.eps,
            per_value: (norm.width() as f32).recip(),
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RowPart {
    own: u64,
    placed: u64,
    bytes: u32,
    first_stretch: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Divisor {
    by: u32,
    inverse: u32,
}

impl Divisor {
    fn new(by: usize) -> Self {
        Self { by: by as u32, inverse: u32::MAX / by.max(1) as u32 }
    }
}

/// `Experts` in the kernel. What is empty has no address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ExpertArguments {
    table: u64,
    picked: u64,
    parts: [RowPart; 3],
    placed_picks: u64,
    stretches: Divisor,
    most_rows: Divisor,
    picks: Divisor,
    local: Divisor,
    rows: u32,
    room: u32,
    alignment: u32,
    places_of_row: u32,
    records_at: u32,
    record_len: u32,
    ids_at: u32,
    ids_stride: u32,
    tallies_at: u32,
    tile: u32,
    share: u32,
    step: u32,
    has_wide_picks: u32,
    clears: u32,
}

/// `Placer::COUNTERS` in the kernel.
const PLACING_COUNTERS: usize = 2048;

impl ExpertArguments {
    /// A warp moves `stretch` bytes of a row at once. If the call routes, a block has `threads` to place `tile` rows.
    pub fn new(Switching { call, layout }: &Switching, stretch: usize, (threads, tile): (usize, usize)) -> Self {
        let (Experts { switch, own, placed, .. }, [scales, weights, stretches]) = (call, call.stretch_marks(stretch));
        let address = |span: Span| if span.len > 0 { span.address } else { 0 };
        let part = |own, placed, bytes: usize, first_stretch: usize| RowPart {
            own: address(own),
            placed: address(placed),
            bytes: bytes as u32,
            first_stretch: first_stretch as u32,
        };
        let warps = (threads / WARP).min(switch.alignment.map_or(usize::MAX, |_| PLACING_COUNTERS / layout.local));
        Self {
            table: call.table.address,
            picked: own.picks.address,
            parts: [
                part(own.rows, placed.rows, call.row_bytes(), 0),
                part(own.scales, placed.scales, call.scale_bytes, scales),
                part(own.weights, placed.weights, usize::from(call.has_weights) * 4 * switch.picks, weights),
            ],
            placed_picks: address(placed.picks),
            stretches: Divisor::new(stretches.max(1)),
            most_rows: Divisor::new(switch.most_rows),
            picks: Divisor::new(switch.picks),
            local: Divisor::new(layout.local),
            rows: own.count as u32,
            room: placed.count as u32,
            alignment: switch.alignment.unwrap_or(0) as u32,
            places_of_row: layout.places_of_row as u32,
            records_at: layout.records_at as u32,
            record_len: layout.record_len as u32,
            ids_at: layout.ids_at as u32,
            ids_stride: layout.ids_stride as u32,
            tallies_at: layout.tallies_at as u32,
            tile: tile as u32,
            share: (tile * switch.picks).div_ceil(warps).next_multiple_of(WARP) as u32,
            step: call.step as u32,
            has_wide_picks: call.has_wide_picks().into(),
            clears: call.clears.into(),
        }
    }
}

const _: () = assert!(size_of::<ExpertArguments>() == 184);
const _: () = assert!(size_of::<Arguments>() == 688 && size_of::<List>() == 8200 && size_of::<NormArguments>() == 72);
