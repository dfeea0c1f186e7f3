//! One of NCCL's collectives, for NCCL or for a group.

use std::ffi::c_int;

use super::api::{Address, CallConfig, Comm, Nccl, Status};
use crate::group::{Collective, Kind, Span};
use crate::{DType, Op};

/// NCCL's arguments. Those that its kind has no use for are zero.
#[derive(Clone, Copy)]
pub struct Call {
    pub kind: Kind,
    pub from: Address,
    pub to: Address,
    pub count: usize,
    pub dtype: c_int,
    pub op: c_int,
    pub root: c_int,
    pub comm: Comm,
    pub stream: Address,
}

/// The same in a group's terms.
#[derive(Clone, Copy)]
pub(super) struct Translated {
    pub kind: Kind,
    pub dtype: DType,
    pub op: Op,
    root: usize,
    spans: [[Span; 1]; 2],
    /// Of the larger buffer, in the rank that has the largest.
    pub bytes: usize,
    pub stream: Address,
    /// Its input overlaps its output in a way that NCCL lets pass. No other rank knows that, so it cannot go to NCCL.
    pub needs_copy: bool,
}

/// No buffer is there.
const NOWHERE: u64 = 1 << 62;

impl Translated {
    pub fn input(&self) -> Span {
        self.spans[0][0]
    }

    /// The same with its input at that address.
    pub fn reading(&self, address: u64) -> Self {
        Self { spans: [[Span { address, ..self.input() }], self.spans[1]], ..*self }
    }

    #[inline]
    pub fn collective(&self) -> Collective<'_> {
        let &Self { kind, dtype, op, root, spans: [ref inputs, ref outputs], .. } = self;
        Collective { kind, dtype, op, root, inputs, outputs }
    }

    /// Whether one launch can have both.
    pub fn coalesces_with(&self, next: &Self) -> bool {
        self.kind.coalesces() && (self.kind, self.dtype, self.op) == (next.kind, next.dtype, next.op)
    }
}

/// `None` where the two libraries could differ by more than rounding: NCCL's minimum and maximum skip a NaN, its mean of
/// integers wraps before it divides, and it rounds fp8 after each rank. Its other operations are handles.
#[inline]
fn reduction(dtype: DType, op: c_int) -> Option<Op> {
    let is_float = matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64);
    match op {
        _ if matches!(dtype, DType::F8E4M3 | DType::F8E5M2) => None,
        0 => Some(Op::Sum),
        1 => Some(Op::Product),
        2 if !is_float => Some(Op::Max),
        3 if !is_float => Some(Op::Min),
        4 if is_float => Some(Op::Average),
        _ => None,
    }
}

impl Call {
    /// `None` if it is NCCL's to do, or to refuse.
    #[inline]
    pub(super) fn translate(&self, rank: usize, size: usize) -> Option<Translated> {
        use DType::*;
        let dtypes = [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2];
        let (kind, root) = (self.kind, usize::try_from(self.root).ok()?);
        let dtype = *dtypes.get(usize::try_from(self.dtype).ok()?)?;
        let part = self.count.checked_mul(dtype.size()).filter(|&part| part > 0)?;
        let (whole, on_root) = (part.checked_mul(size)?, if rank == root { part } else { 0 });
        let (from, to) = match kind {
            Kind::AllReduce => (part, part),
            Kind::AllGather => (part, whole),
            Kind::ReduceScatter => (whole, part),
            Kind::Broadcast => (on_root, part),
            Kind::Reduce => (part, on_root),
            Kind::AllToAll => (whole, whole),
            _ => return None,
        };
        // The ranks need agree only on the length of what is merely moved.
        let (dtype, op) = if kind.reduces() { (dtype, reduction(dtype, self.op)?) } else { (U8, Op::Sum) };
        let span = |address: Address, len| {
            address
                .checked_add(len)
                .filter(|_| address != 0 || len == 0)
                .map(|_| [Span { address: address as u64, len }])
        };
        let (spans, bytes) = ([span(self.from, from)?, span(self.to, to)?], from.max(to));
        let call = Translated { kind, dtype, op, root, spans, bytes, stream: self.stream, needs_copy: false };
        let is_valid = |call: &Translated| call.collective().is_valid(rank, size);
        Some(call)
            .filter(is_valid)
            .or_else(|| is_valid(&call.reading(NOWHERE)).then_some(Translated { needs_copy: true, ..call }))
    }

    /// # Safety
    /// NCCL's terms hold. `config` may be null.
    #[inline]
    pub unsafe fn forward(&self, nccl: &Nccl, config: *const CallConfig) -> Status {
        let &Self { kind, from, to, count, dtype, op, root, comm, stream } = self;
        macro_rules! either {
            ($plain:ident, $configured:ident $(, $more:ident)*) => {
                // SAFETY: the caller's promise.
                unsafe {
                    match config.is_null() {
                        true => nccl.$plain(from, to, count, dtype, $($more,)* comm, stream),
                        false => nccl.$configured(from, to, count, dtype, $($more,)* comm, stream, config),
                    }
                }
            };
        }
        match kind {
            Kind::AllReduce => either!(ncclAllReduce, ncclAllReduceConfig, op),
            Kind::AllGather => either!(ncclAllGather, ncclAllGatherConfig),
            Kind::ReduceScatter => either!(ncclReduceScatter, ncclReduceScatterConfig, op),
            Kind::Broadcast => either!(ncclBroadcast, ncclBroadcastConfig, root),
            Kind::Reduce => either!(ncclReduce, ncclReduceConfig, op, root),
            Kind::AllToAll => either!(ncclAlltoAll, ncclAlltoAllConfig),
            Kind::Gather => either!(ncclGather, ncclGatherConfig, root),
            Kind::Scatter => either!(ncclScatter, ncclScatterConfig, root),
            _ => unreachable!("NCCL has no {}", kind.name()),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::super::api::{F32, SUM};
    use super::*;

    pub fn call(kind: Kind, count: usize) -> Call {
        Call { kind, from: 1 << 32, to: 2 << 32, count, dtype: F32, op: SUM, root: 0, comm: 1, stream: 0 }
    }

    #[test]
    fn every_rank_finds_the_same_size_and_needs_only_its_own_buffers() {
        let (broadcast, reduce) = (call(Kind::Broadcast, 10), call(Kind::Reduce, 10));
        for (call, bytes) in [(broadcast, 40), (reduce, 40), (call(Kind::AllGather, 10), 120)] {
            assert_eq!([0, 1, 2].map(|rank| call.translate(rank, 3).unwrap().bytes), [bytes; 3]);
        }
        for call in [Call { from: 0, ..broadcast }, Call { to: 0, ..reduce }] {
            assert!(call.translate(1, 3).is_some() && call.translate(0, 3).is_none());
        }
        let in_place = Call { from: (2 << 32) + 40, ..call(Kind::AllGather, 10) };
        assert_eq!([0, 1, 2].map(|rank| in_place.translate(rank, 3).unwrap().needs_copy), [true, false, true]);
    }

    #[test]
    fn nccl_gets_what_it_would_do_otherwise_or_refuse() {
        let sum = call(Kind::AllReduce, 10);
        let others = [
            Call { op: 2, ..sum },
            Call { op: 4, dtype: 2, ..sum },
            Call { op: 5, ..sum },
            Call { dtype: 10, ..sum },
            Call { dtype: 12, ..sum },
            Call { count: 0, ..sum },
            Call { count: usize::MAX, ..sum },
            Call { root: 2, ..call(Kind::Reduce, 10) },
            call(Kind::Gather, 10),
        ];
        assert_eq!(others.iter().position(|call| call.translate(0, 2).is_some()), None);
        let own = [sum, Call { op: 4, ..sum }, Call { op: 2, dtype: 2, ..sum }, Call { to: sum.from, ..sum }];
        assert_eq!(own.map(|call| call.translate(0, 2).unwrap().op), [Op::Sum, Op::Average, Op::Max, Op::Sum]);
    }
}
