//! From a collective to what each pair of ranks moves. Pure arithmetic, shared by the CPU and the GPU.

use std::array::from_fn;

use super::call::{Call, Kind};
use super::op::Reduction;
use super::{MOST_RANKS, Op};
use crate::{DType, Error, Result, limits};

/// Bytes in host or GPU memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Span {
    pub address: u64,
    pub len: usize,
}

impl Span {
    /// As much of that range as it has.
    #[inline]
    pub(super) fn cut(self, at: usize, most: usize) -> Self {
        let at = at.min(self.len);
        Self { address: self.address + at as u64, len: most.min(self.len - at) }
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < (self.address + self.len as u64).min(other.address + other.len as u64)
    }

    /// One part for each rank's count of elements.
    pub fn split(self, counts: &[usize], size: usize, dtype: DType) -> Result<Vec<Self>> {
        if counts.len() != size {
            return Err(Error::invalid(format!("there are {} counts, and the group has {size} ranks", counts.len())));
        }
        let total = counts.iter().try_fold(0usize, |total, &count| total.checked_add(count));
        if total.and_then(|total| total.checked_mul(dtype.size())) != Some(self.len) {
            let held = self.len / dtype.size();
            return Err(Error::invalid(format!("the counts {counts:?} do not add up to the buffer's {held} elements")));
        }
        let mut at = 0;
        let part = |count: &usize| {
            let part = self.cut(at, count * dtype.size());
            at += part.len;
            part
        };
        Ok(counts.iter().map(part).collect())
    }
}

/// Where a side has a part for each rank, it is either that many spans or one that is cut evenly.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Collective<'a> {
    pub kind: Kind,
    pub dtype: DType,
    pub op: Op,
    pub root: usize,
    pub inputs: &'a [Span],
    pub outputs: &'a [Span],
}

pub(super) type Parts = [Span; MOST_RANKS];

/// A collective's one or two exchanges.
pub(super) type Plan = (Exchange, Option<Exchange>);

/// Each array is by rank. This rank's own entries are its own contribution and where that goes.
#[derive(Clone, Copy)]
pub(super) struct Exchange {
    pub rank: usize,
    pub size: usize,
    pub sends: Parts,
    /// In a reduction they are all the same.
    pub receives: Parts,
    pub calls: [Call; MOST_RANKS],
    pub expected: [Call; MOST_RANKS],
    pub reduction: Option<Reduction>,
    /// The longest part of any rank, where the calls prove that all ranks know it.
    pub longest: Option<usize>,
    /// Every rank sends all of its peers the same bytes.
    pub sends_all_the_same: bool,
    /// It belongs to a collective with a root, so most pairs move nothing.
    pub is_sparse: bool,
}

pub(super) fn share_of(whole: Span, among: usize) -> usize {
    whole.len.div_ceil(among).next_multiple_of(256)
}

fn shares(whole: Span, among: usize) -> Parts {
    let share = share_of(whole, among);
    from_fn(|at| whole.cut(at * share, share))
}

impl Collective<'_> {
    pub(super) const BARRIER: Self =
        Self { kind: Kind::Barrier, dtype: DType::U8, op: Op::Sum, root: 0, inputs: &[], outputs: &[] };

    /// Its exchanges. From `two_shot_from` bytes an all-reduce scatters and then gathers, which moves less.
    pub(super) fn plan(&self, rank: usize, size: usize, two_shot_from: usize) -> Result<Plan> {
        let exchange = self.exchange(rank, size).map_err(|error| match error {
            Error::Invalid { reason } => Error::invalid(format!("{}: {reason}", self.kind.name())),
            error => error,
        })?;
        let (input, output) = (exchange.sends[rank], exchange.receives[rank]);
        if self.kind != Kind::AllReduce || size <= 2 || input.len < two_shot_from {
            return Ok((exchange, None));
        }
        let (longest, inputs, outputs) = (Some(share_of(input, size)), shares(input, size), shares(output, size));
        let own = [outputs[rank]; _];
        let scatter = Exchange { sends: inputs, receives: own, longest, sends_all_the_same: false, ..exchange };
        Ok((scatter, Some(Exchange { sends: own, receives: outputs, longest, reduction: None, ..exchange })))
    }

    fn exchange(&self, rank: usize, size: usize) -> Result<Exchange> {
        let Self { kind, dtype, op, root, .. } = *self;
        if root >= size {
            return Err(Error::invalid(format!("the root is {root}, and the group has {size} ranks")));
        }
        let reduction = kind.reduces().then(|| Reduction::new(dtype, op)).transpose()?;
        self.check_spans(reduction)?;
        let [input, output] = [self.inputs, self.outputs].map(|spans| spans.first().copied().unwrap_or_default());
        let root_only = |span| from_fn(|peer| if peer == root { span } else { Span::default() });
        let (none, is_root) = (Parts::default(), rank == root);
        let (inputs, outputs) =
            (|| self.parts("input", self.inputs, size), || self.parts("output", self.outputs, size));
        let (sends, receives, longest): (Parts, Parts, _) = match kind {
            Kind::Barrier => (none, none, Some(0)),
            Kind::Broadcast => (if is_root { [input; _] } else { none }, root_only(output), Some(output.len)),
            Kind::AllReduce => ([input; _], [output; _], Some(input.len)),
            Kind::Reduce => (root_only(input), if is_root { [output; _] } else { none }, Some(input.len)),
            Kind::ReduceScatter => (inputs()?, [output; _], Some(output.len)),
            Kind::UnevenReduceScatter => (inputs()?, [output; _], None),
            Kind::AllGather => ([input; _], outputs()?, Some(input.len)),
            Kind::Gather => (root_only(input), if is_root { outputs()? } else { none }, Some(input.len)),
            Kind::Scatter => (if is_root { inputs()? } else { none }, root_only(output), Some(output.len)),
            Kind::AllToAll | Kind::AllGatherList | Kind::GatherList | Kind::ScatterList => {
                (inputs()?, outputs()?, None)
            }
        };
        let (from, to) = (sends[rank], receives[rank]);
        if from.len != to.len {
            let (from, to) = (from.len / dtype.size(), to.len / dtype.size());
            return Err(Error::invalid(format!(
                "this rank's part has {from} elements in the input and {to} in the output"
            )));
        }
        // A piece is written only after the same piece of this rank's own part has been read.
        let clashes = |(read, written): (Span, Span)| {
            read.overlaps(written) && (kind.is_all_to_all() || (read, written) != (from, to) || from != to)
        };
        if sends[..size].iter().any(|&read| receives[..size].iter().any(|&written| clashes((read, written)))) {
            return Err(Error::invalid("the input and the output overlap, other than by this rank's own part"));
        }
        let call = |span: Span| match longest.unwrap_or(span.len) {
            // A rank with nothing to move may not know the type.
            0 => Call::new(kind, op, DType::U8, root, 0),
            len => Call::new(kind, op, dtype, root, len),
        };
        Ok(Exchange {
            rank,
            size,
            sends,
            receives,
            calls: sends.map(call),
            expected: receives.map(call),
            reduction,
            longest,
            sends_all_the_same: matches!(kind, Kind::AllReduce | Kind::AllGather | Kind::Broadcast),
            is_sparse: matches!(kind, Kind::Broadcast | Kind::Reduce | Kind::Gather | Kind::Scatter),
        })
    }

    fn check_spans(&self, reduction: Option<Reduction>) -> Result<()> {
        let (dtype, alignment) = (self.dtype, reduction.map_or(1, |reduction| reduction.dtype.size()));
        for span in self.inputs.iter().chain(self.outputs).filter(|span| span.len > 0) {
            limits::MESSAGE_BYTES.check(span.len as u64)?;
            if !span.len.is_multiple_of(dtype.size()) {
                return Err(Error::invalid(format!("{} bytes are not a whole number of {dtype}", span.len)));
            }
            if !span.address.is_multiple_of(alignment as u64) {
                return Err(Error::invalid(format!("a buffer of {dtype} must be aligned to {alignment} bytes")));
            }
        }
        Ok(())
    }

    fn parts(&self, what: &str, spans: &[Span], size: usize) -> Result<Parts> {
        let may_differ = self.kind.is_all_to_all() || self.kind == Kind::UnevenReduceScatter;
        match *spans {
            [whole] if whole.len.is_multiple_of(size * self.dtype.size()) => {
                Ok(from_fn(|peer| whole.cut(peer * (whole.len / size), whole.len / size)))
            }
            [whole] => {
                let count = whole.len / self.dtype.size();
                Err(Error::invalid(format!("the {what}'s {count} elements do not divide among {size} ranks")))
            }
            _ if may_differ && spans.len() == size => Ok(from_fn(|peer| spans.get(peer).copied().unwrap_or_default())),
            _ => Err(Error::invalid(format!("the {what} has {} parts, and the group has {size} ranks", spans.len()))),
        }
    }
}

impl Exchange {
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.size).filter(move |&peer| peer != rank)
    }

    #[inline]
    pub fn has_one_source(&self) -> bool {
        self.sends[1..self.size].iter().all(|&part| part == self.sends[0])
    }

    /// Whether every part is whole units of that many bytes, and aligned to them.
    #[inline]
    pub fn is_in_units_of(&self, unit: usize) -> bool {
        let is_whole = |part: &Span| part.len == 0 || (part.address | part.len as u64).is_multiple_of(unit as u64);
        self.sends[..self.size].iter().chain(&self.receives[..self.size]).all(is_whole)
    }

    /// The longest part that this rank sends or receives.
    #[inline]
    pub fn longest_here(&self) -> usize {
        (0..self.size).map(|peer| self.sends[peer].len.max(self.receives[peer].len)).max().unwrap_or(0)
    }

    /// The same calls, with only the parts whose length is `wanted`.
    pub fn only(&self, wanted: impl Fn(usize) -> bool) -> Self {
        let keep = |part: Span| if wanted(part.len) { part } else { Span::default() };
        Self { sends: self.sends.map(keep), receives: self.receives.map(keep), ..*self }
    }

    /// Both ranks of a pair count the same, or else their calls differ.
    #[inline]
    pub fn pieces_with(&self, peer: usize, piece_bytes: usize) -> usize {
        self.sends[peer].len.max(self.receives[peer].len).div_ceil(piece_bytes).max(1)
    }

    #[inline]
    pub fn pieces(&self, piece_bytes: usize) -> usize {
        (0..self.size).map(|peer| self.pieces_with(peer, piece_bytes)).max().unwrap_or(1)
    }
}
