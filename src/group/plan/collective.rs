//! A collective's checks, and what each pair of ranks moves for it.

use std::array::from_fn;

use super::{Call, Exchange, Kind, Op, Parts, Reduction, Span};
use crate::{DType, Error, Result, limits};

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

fn shares(whole: Span, among: usize) -> Parts {
    let share = whole.share(among);
    from_fn(|at| whole.cut(at * share, share))
}

impl Collective<'_> {
    pub(crate) const BARRIER: Self =
        Self { kind: Kind::Barrier, dtype: DType::U8, op: Op::Sum, root: 0, inputs: &[], outputs: &[] };

    pub(crate) fn is_valid(&self, rank: usize, size: usize) -> bool {
        self.exchange(rank, size).is_ok()
    }

    /// From `two_shot_from` bytes an all-reduce scatters and then gathers, which moves less.
    pub(crate) fn exchanges(
        &self,
        rank: usize,
        size: usize,
        two_shot_from: usize,
    ) -> Result<(Exchange, Option<Exchange>)> {
        let exchange = self.exchange(rank, size).map_err(|error| match error {
            Error::Invalid { reason } => Error::invalid(format!("{}: {reason}", self.kind.name())),
            error => error,
        })?;
        let (input, output) = (exchange.sends[rank], exchange.receives[rank]);
        if self.kind != Kind::AllReduce || size <= 2 || input.len < two_shot_from {
            return Ok((exchange, None));
        }
        let (longest, inputs, outputs) = (Some(input.share(size)), shares(input, size), shares(output, size));
        let own = [outputs[rank]; _];
        let scatter = Exchange { sends: inputs, receives: own, longest, has_one_payload: false, ..exchange };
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
            has_one_payload: matches!(kind, Kind::AllReduce | Kind::AllGather | Kind::Broadcast | Kind::Reduce),
            root: kind.has_root().then_some(root),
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
