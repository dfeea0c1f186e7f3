//! Sending rows to their experts, and summing what comes back, on the CPU and on streams.

use std::ops::Range;
use std::time::Duration;

use super::cpu::{read, written};
use super::stream::{common_dtype, source, target};
use super::{Group, StreamGroup};
use crate::group::plan::{Experts, Number, Side, Span, Step, Switch, TableLayout};
use crate::stream::Capture;
use crate::stream::sealed::Phase;
use crate::{AsStream, DType, RawStream, Result, Source, Target};

/// Where every rank's rows go. All dispatches and combines with it use the same places, in any order with other routings'.
///
/// `B` holds its table: a `Vec` on the CPU, and a buffer of the caller's on a GPU.
#[derive(Debug)]
pub struct Routing<B> {
    switch: Switch,
    rows: usize,
    layout: TableLayout,
    table: B,
}

impl<B> Routing<B> {
    /// It is `u32`s.
    pub fn table(&self) -> &B {
        &self.table
    }

    /// Where the table has the number of rows that pick each of this rank's experts.
    pub fn counts(&self) -> Range<usize> {
        self.layout.counts()
    }

    /// Where it has the index after each of those experts' rows, in the expert-major layout.
    pub fn ends(&self) -> Range<usize> {
        self.layout.ends()
    }

    /// `picks` are as in a [`Picks`].
    fn call(
        &self,
        step: Step,
        (dtype, width): (DType, usize),
        [table, own, placed]: [Span; 3],
        picks: Option<[Span; 3]>,
    ) -> Result<Experts> {
        let room = placed.len.checked_div(width.saturating_mul(dtype.size()));
        let room = room.ok_or_else(|| Experts::invalid(step, "a row needs at least one element"))?;
        let [weights, placed_weights, placed_picks] = picks.unwrap_or_default();
        let own = Side { count: self.rows, rows: own, weights, ..Side::default() };
        let placed =
            Side { count: room, rows: placed, weights: placed_weights, picks: placed_picks, ..Side::default() };
        Ok(Experts {
            dtype,
            width,
            has_weights: picks.is_some(),
            own,
            placed,
            ..Experts::new(self.switch, step, table)
        })
    }
}

/// What may go with the rows of a dispatch. Each has an item for each pick.
#[derive(Debug)]
pub struct Picks<'a> {
    /// This rank's.
    pub weights: &'a [f32],
    /// Gets those of the rows that come. One for an expert on another rank, or for no row, is 0.
    pub placed_weights: &'a mut [f32],
    /// Only for the flat layout. Gets each of those weights' expert's index on this rank, or -1.
    pub placed_experts: Option<&'a mut [i64]>,
}

/// As [`Picks`], on a GPU.
#[allow(missing_docs, missing_debug_implementations)]
pub struct StreamPicks<'a> {
    pub weights: &'a dyn Source,
    pub placed_weights: &'a mut dyn Target,
    pub placed_experts: Option<&'a mut dyn Target>,
}

fn routing_call(switch: &Switch, table: Span, (picks, dtype): (Span, Option<DType>)) -> Result<Experts> {
    let Some(dtype @ (DType::I32 | DType::I64)) = dtype else {
        return Err(Experts::invalid(Step::Route, "the picks must be i32 or i64"));
    };
    let own = Side { count: picks.len / dtype.size() / switch.picks.max(1), picks, ..Side::default() };
    Ok(Experts { own, ..Experts::new(*switch, Step::Route, table) })
}

impl Group {
    /// Tells every rank which experts each of this rank's rows has picked. `I` is `i32` or `i64`.
    ///
    /// An expert that does not exist ends the group, as does a dispatch or a combine with too little room.
    pub fn route<I: Number>(&mut self, switch: &Switch, picks: &[I], timeout: Duration) -> Result<Routing<Vec<u32>>> {
        let layout = switch.layout(self.size())?;
        let mut table = vec![0; layout.len];
        let call = routing_call(switch, written(&mut table), (read(picks), Some(I::DTYPE)))?;
        // SAFETY: the spans' slices are borrowed.
        unsafe { self.0.switch(&call, &RawStream::DEFAULT, timeout) }?;
        Ok(Routing { switch: *switch, rows: call.own.count, layout, table })
    }

    /// Sends each row of `input`, which are `width` long, to its experts. `output` gets the rows that come here, and the rest
    /// of it stays as it is.
    pub fn dispatch<T: Number>(
        &mut self,
        routing: &Routing<Vec<u32>>,
        output: &mut [T],
        input: &[T],
        width: usize,
        picks: Option<Picks>,
        timeout: Duration,
    ) -> Result<()> {
        let picks = picks
            .map(|it| [read(it.weights), written(it.placed_weights), written(it.placed_experts.unwrap_or_default())]);
        let spans = [read(&routing.table), read(input), written(output)];
        // SAFETY: the spans' slices are borrowed, and any bits are a valid `T`.
        unsafe {
            self.0.switch(&routing.call(Step::Dispatch, (T::DTYPE, width), spans, picks)?, &RawStream::DEFAULT, timeout)
        }
    }

    /// Gives each of this rank's rows the sum of what the ranks' `input`s have in its places. `T` is `bf16`, `f16` or `f32`.
    pub fn combine<T: Number>(
        &mut self,
        routing: &Routing<Vec<u32>>,
        output: &mut [T],
        input: &[T],
        width: usize,
        timeout: Duration,
    ) -> Result<()> {
        let spans = [read(&routing.table), written(output), read(input)];
        // SAFETY: the spans' slices are borrowed, and any bits are a valid `T`.
        unsafe {
            self.0.switch(&routing.call(Step::Combine, (T::DTYPE, width), spans, None)?, &RawStream::DEFAULT, timeout)
        }
    }
}

impl StreamGroup {
    /// As [`Group::route`]. `table` must have [`Switch::table_len`] `u32`s. The CPU learns no count.
    pub fn route<B: Target>(
        &mut self,
        stream: &impl AsStream,
        switch: &Switch,
        picks: &impl Source,
        mut table: B,
    ) -> Result<Routing<B>> {
        let (capture, mut rows) =
            (self.order().check_buffers(stream, [picks.context(), table.context()].into_iter())?, 0);
        self.switch(stream, capture, |phase| {
            let call =
                routing_call(switch, target(&mut table, stream, phase), (source(picks, stream, phase), picks.dtype()));
            call.inspect(|call| rows = call.own.count)
        })?;
        Ok(Routing { switch: *switch, rows, layout: switch.layout(self.size())?, table })
    }

    /// As [`Group::dispatch`].
    pub fn dispatch(
        &mut self,
        stream: &impl AsStream,
        routing: &Routing<impl Source>,
        output: &mut impl Target,
        input: &impl Source,
        width: usize,
        mut picks: Option<StreamPicks>,
    ) -> Result<()> {
        let (dtype, table) =
            (common_dtype("dispatch", output.dtype(), input.dtype())?.unwrap_or(DType::U8), &routing.table);
        let others = picks.iter().flat_map(|it| {
            [it.weights.context(), it.placed_weights.context(), it.placed_experts.as_ref().and_then(|it| it.context())]
        });
        let capture =
            self.order().check_buffers(stream, others.chain([table.context(), input.context(), output.context()]))?;
        self.switch(stream, capture, |phase| {
            let picks = picks.as_mut().map(|StreamPicks { weights, placed_weights, placed_experts }| {
                [
                    source(*weights, stream, phase),
                    target(*placed_weights, stream, phase),
                    placed_experts.as_mut().map_or_else(Span::default, |it| target(*it, stream, phase)),
                ]
            });
            let spans = [source(table, stream, phase), source(input, stream, phase), target(output, stream, phase)];
            routing.call(Step::Dispatch, (dtype, width), spans, picks)
        })
    }

    /// As [`Group::combine`].
    pub fn combine(
        &mut self,
        stream: &impl AsStream,
        routing: &Routing<impl Source>,
        output: &mut impl Target,
        input: &impl Source,
        width: usize,
    ) -> Result<()> {
        let (dtype, table) =
            (common_dtype("combine", output.dtype(), input.dtype())?.unwrap_or(DType::U8), &routing.table);
        let capture =
            self.order().check_buffers(stream, [table.context(), input.context(), output.context()].into_iter())?;
        self.switch(stream, capture, |phase| {
            let spans = [source(table, stream, phase), target(output, stream, phase), source(input, stream, phase)];
            routing.call(Step::Combine, (dtype, width), spans, None)
        })
    }

    /// `call` notes the use of each of its buffers.
    fn switch(
        &mut self,
        stream: &impl AsStream,
        capture: Capture,
        mut call: impl FnMut(Phase) -> Result<Experts>,
    ) -> Result<()> {
        let timeout = self.0.channels.timeout();
        // SAFETY: a raw buffer's maker vouches for it, and cudarc frees its own only after the use recorded below.
        let queued = call(Phase::Before).and_then(|call| unsafe { self.0.switch_on(&call, stream, capture, timeout) });
        queued.and(call(Phase::After).map(drop))
    }
}
