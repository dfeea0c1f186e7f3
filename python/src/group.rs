//! A group's collectives. Its pairs' own channels go to Python as ordinary ends.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use warpring::bindings::{DynamicGroup, FailureHold, Member, Release};
use warpring::{Channel, Gpu};

use crate::arguments::{Place, Timeout, describe_wait};
use crate::channel::{Ends, ends_of};
use crate::collective::{Call, Operands, Side, operand, span_of};
use crate::errors::Outcome;
use crate::guarded::{Guarded, waiting, within};
use crate::tagged::Roster;
use crate::values::{Access, Streams};
use crate::{holds, rms_norm};

/// An aborted call fails within a few ticks, unless other work is ahead of it on its stream.
const ABORTS_WITHIN: Duration = Duration::from_millis(100);

#[pyclass(frozen, module = "warpring._native")]
pub struct NativeGroup(pub Guarded<DynamicGroup>, pub Streams, Option<Arc<FailureHold>>);

impl NativeGroup {
    fn new(mut group: DynamicGroup, gpu: Option<Gpu>, holds: bool) -> Outcome<Self> {
        holds.then(|| group.hold_on_failure()).transpose()?;
        let hold = group.hold();
        Ok(Self(Guarded::abandoned_by(group, DynamicGroup::abort).on(gpu), Streams::new(gpu), hold))
    }

    /// `gpu` is -1 for the CPU.
    fn with_ends(
        gpu: i32,
        make: impl FnOnce(Option<Gpu>) -> warpring::Result<(DynamicGroup, Vec<Option<Channel>>)>,
    ) -> Outcome<(Self, Vec<Option<Ends>>)> {
        let (place, gpu) = (Place::new(Some(gpu))?, usize::try_from(gpu).ok().map(Gpu::new).transpose()?);
        let holds = gpu.is_some() && Release::by_default()?.is_some();
        let (group, channels) = make(gpu)?;
        let links = Self::new(group, gpu, holds)?;
        let ends = channels.into_iter().map(|channel| channel.map(|channel| ends_of(channel, place)).transpose());
        Ok((links, ends.collect::<Outcome<_>>()?))
    }

    /// Of each wait for another rank.
    #[inline]
    fn limit(&self, timeout: Timeout) -> Duration {
        if self.1.gpu().is_some() { timeout.on_gpu() } else { timeout.on_cpu() }
    }

    #[inline]
    fn perform(&self, py: Python, call: Call, operands: Operands, timeout: Timeout) -> Outcome {
        let limit = self.limit(timeout);
        operands.run(call, &self.1, |collective, stream| {
            // SAFETY: the operands live through the call, and `Operands::run` keeps those on a GPU in stream order.
            self.0.run(py, timeout.on_cpu(), |group| Ok(unsafe { group.run(collective, stream, limit) }?))
        })
    }
}

#[pymethods]
impl NativeGroup {
    /// `gpu` is -1 for the CPU. Errors give a rank's entry in `global_ranks` too, if it has one.
    #[staticmethod]
    fn join(
        py: Python,
        name: &str,
        place: (usize, usize),
        global_ranks: Vec<usize>,
        gpu: i32,
        with_channels: bool,
        timeout: Timeout,
    ) -> Outcome<(Self, Vec<Option<Ends>>)> {
        waiting(py, &false.into(), || {
            let member = Member::new(name, place.0, place.1)?.with_global_ranks(global_ranks);
            // A rank that never starts cannot be seen to die.
            Self::with_ends(gpu, |gpu| DynamicGroup::join_paced(member, gpu, with_channels, timeout.on_gpu()))
        })
    }

    /// The first step of a shrink, which checks its arguments. The caller then aborts the group's channels.
    fn end_for_shrink(&self, py: Python, stalled: Vec<usize>, _timeout: Timeout) -> Outcome {
        self.0.run(py, Duration::MAX, |group| {
            group.mesh().end_for_shrink(&stalled)?;
            // Reporting the failure tells the threads that are blocked behind it.
            _ = within(ABORTS_WITHIN, "aborted collectives", || group.synchronize());
            Ok(())
        })
    }

    fn shrink(&self, py: Python, stalled: Vec<usize>, timeout: Timeout) -> Outcome<(Self, Vec<Option<Ends>>)> {
        let gpu = self.1.ordinal();
        self.0.run(py, Duration::MAX, |group| Self::with_ends(gpu, |_| group.shrink_paced(&stalled, timeout.on_gpu())))
    }

    /// A group on the CPU, with no channels.
    #[staticmethod]
    fn of_survivors(py: Python, roster: &Roster, stalled: Vec<usize>, timeout: Timeout) -> Outcome<Self> {
        waiting(py, &false.into(), || {
            Self::new(DynamicGroup::of_survivors(&roster.0, &stalled, timeout.on_gpu())?, None, false)
        })
    }

    /// This rank, the ranks in the group that it was shrunk from, and the last collective that they completed there.
    fn origin(&self, py: Python) -> Outcome<(usize, Vec<usize>, u64)> {
        self.0.run(py, Duration::MAX, |group| {
            let Member { old_ranks, last_completed, .. } = group.mesh().member();
            Ok((group.rank(), old_ranks.clone(), *last_completed))
        })
    }

    /// The same ranks on a GPU. It needs no more descriptors, and takes no place among that group's collectives.
    #[staticmethod]
    fn join_beside(py: Python, roster: &Roster, gpu: usize, may_hold: bool, timeout: Timeout) -> Outcome<Self> {
        waiting(py, &false.into(), || {
            let (gpu, holds) = (Gpu::new(gpu)?, Release::by_default()?.is_some() && may_hold);
            Self::new(DynamicGroup::join_beside(&roster.0, gpu, timeout.on_gpu())?, Some(gpu), holds)
        })
    }

    fn run<'py>(&self, py: Python, call: Call, outputs: Side<'py>, inputs: Side<'py>, timeout: Timeout) -> Outcome {
        self.perform(py, call, Operands::new(outputs, inputs, &self.1)?, timeout)
    }

    fn run_in_place(&self, call: Call, value: &Bound<PyAny>, is_written: bool, timeout: Timeout) -> Outcome {
        self.perform(value.py(), call, Operands::in_place(value, is_written, &self.1)?, timeout)
    }

    fn all_reduce_rms_norm<'py>(
        &self,
        x: &Bound<'py, PyAny>,
        residual: &Bound<'py, PyAny>,
        weight: &Bound<'py, PyAny>,
        eps: f32,
        timeout: Timeout,
    ) -> Outcome<Bound<'py, PyAny>> {
        let limit = self.limit(timeout);
        rms_norm::run([x, residual, weight], eps, &self.1, |norm, stream| {
            // SAFETY: the arrays live through the call, and `rms_norm::run` keeps those on a GPU in stream order.
            self.0.run(x.py(), timeout.on_cpu(), |group| Ok(unsafe { group.run_rms_norm(norm, stream, limit) }?))
        })
    }

    fn register(&self, py: Python, pool: &crate::pool::Pool, timeout: Timeout) -> Outcome {
        self.0.run(py, timeout.on_cpu(), |group| Ok(group.register(&pool.pool, timeout.on_gpu())?))
    }

    /// `verdict` is two 64-bit words, which the current stream has written.
    fn accept_verdict(&self, verdict: &Bound<PyAny>) -> Outcome {
        let (py, arrays) = (verdict.py(), [operand(verdict, Access::Read, &self.1)?]);
        let span = span_of(&arrays[0]);
        self.1.run(py, &arrays, |stream| {
            // SAFETY: `Streams::run` keeps the array in stream order.
            self.0.run(py, Duration::MAX, |group| Ok(unsafe { group.accept_verdict(span, stream) }?))
        })
    }

    fn keep_step(&self, py: Python, is_before: bool) -> Outcome {
        self.0.run(py, Duration::MAX, |group| Ok(group.keep_step(is_before)?))
    }

    fn wait_mode(&self, py: Python) -> Outcome<Option<(String, &'static str)>> {
        self.0.run(py, Duration::MAX, |group| Ok(group.wait_mode().map(describe_wait)))
    }

    fn check(&self, py: Python) -> Outcome {
        self.0.run(py, Duration::MAX, |group| Ok(group.check()?))
    }

    fn synchronize(&self, py: Python, timeout: Timeout) -> Outcome {
        let waited = self.0.run(py, timeout.on_cpu(), |group| drain(group, timeout).and_then(|()| Ok(group.check()?)));
        self.1.let_go();
        waited
    }

    fn close(&self, py: Python, timeout: Timeout) -> Outcome {
        self.0.close(py, |mut group| drain(&mut group, timeout).inspect_err(|_| group.abort()))
    }

    fn abort(&self, py: Python) -> Outcome {
        self.0.close(py, |mut group| {
            group.mesh().give_up();
            // A thread that is blocked behind one of its calls must hear of this before the stream goes on.
            if let Some(hold) = &self.2 {
                _ = within(ABORTS_WITHIN, "aborted collectives", || group.synchronize());
                holds::tell_everyone(hold);
            }
            Ok(())
        })
    }

    /// Whether a failure would be news to the program.
    fn is_unreported(&self) -> bool {
        self.2.as_ref().is_some_and(|hold| !hold.was_reported())
    }

    /// For tests with no GPU. Gives the address of the words on which they play the kernel's part.
    #[cfg(debug_assertions)]
    fn rehearse_holding(&self, py: Python) -> Outcome<Option<usize>> {
        let Some(release) = Release::by_default()? else { return Ok(None) };
        let (holding, words) = self.0.run(py, Duration::MAX, |group| Ok(group.mesh().rehearse_holding(release)?))?;
        std::mem::forget(holding);
        Ok(Some(words))
    }
}

fn drain(group: &mut DynamicGroup, timeout: Timeout) -> Outcome {
    within(timeout.on_cpu(), "queued collectives", || group.synchronize())
}
