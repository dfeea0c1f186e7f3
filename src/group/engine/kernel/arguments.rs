//! The kernels' parameters, as cuda/kernels/collective/ declares them.

use bytemuck::{Pod, Zeroable};

use crate::RawBuffer;
use crate::group::MOST_RANKS;
use crate::group::plan::{Entry, Exchange, Experts, MOST_LISTED, Op, RmsNorm, Span, Switching};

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
    first_unit: u32,
}

/// `Experts` in the kernel. What is empty has no address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ExpertArguments {
    table: u64,
    picked: u64,
    parts: [RowPart; 2],
    weights: u64,
    placed_weights: u64,
    placed_picks: u64,
    rows: u32,
    most_rows: u32,
    room: u32,
    picks: u32,
    local: u32,
    alignment: u32,
    units: u32,
    first_weight: u32,
    masks_at: u32,
    ids_at: u32,
    ids_stride: u32,
    places_at: u32,
    table_len: u32,
    routes: u32,
    has_wide_picks: u32,
    clears: u32,
}

impl ExpertArguments {
    pub fn new(Switching { call, layout }: &Switching) -> Self {
        let (Experts { switch, own, placed, .. }, [first_scale, first_weight, units]) = (*call, call.unit_marks());
        let address = |span: Span| if span.len > 0 { span.address } else { 0 };
        let part = |own, placed, bytes: usize, first_unit: usize| RowPart {
            own: address(own),
            placed: address(placed),
            bytes: bytes as u32,
            first_unit: first_unit as u32,
        };
        Self {
            table: call.table.address,
            picked: own.picks.address,
            parts: [
                part(own.rows, placed.rows, call.row_bytes(), 0),
                part(own.scales, placed.scales, call.scale_bytes, first_scale),
            ],
            weights: address(own.weights),
            placed_weights: address(placed.weights),
            placed_picks: address(placed.picks),
            rows: own.count as u32,
            most_rows: switch.most_rows as u32,
            room: placed.count as u32,
            picks: switch.picks as u32,
            local: layout.local as u32,
            alignment: switch.alignment.unwrap_or(0) as u32,
            units: units as u32,
            first_weight: first_weight as u32,
            masks_at: layout.masks_at as u32,
            ids_at: layout.ids_at as u32,
            ids_stride: layout.ids_stride as u32,
            places_at: layout.places_at as u32,
            table_len: layout.len as u32,
            routes: call.step.routes().into(),
            has_wide_picks: call.has_wide_picks().into(),
            clears: call.clears.into(),
        }
    }
}

const _: () = assert!(size_of::<ExpertArguments>() == 152);
const _: () = assert!(size_of::<Arguments>() == 688 && size_of::<List>() == 8200 && size_of::<NormArguments>() == 72);
