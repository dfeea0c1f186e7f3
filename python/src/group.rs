//! A group. A pair's own channel goes to Python as two ordinary ends.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use pyo3::prelude::*;
use warpring::bindings::tagged::Matcher;
use warpring::bindings::{Act, Communicator, FailureHold, GroupOptions, Member, PairRings, Task, poll_until};
use warpring::{Gpu, RawStream};

use crate::arguments::{Timeout, describe_wait};
use crate::collective::{Call, Listed, Operands, Side, messages_of, operand, span_of};
use crate::errors::{Outcome, invalid};
use crate::guarded::{Guarded, closed_here, waiting, within};
use crate::receiver::Receiver;
use crate::roster::Roster;
use crate::sender::Sender;
use crate::sync::lock;
use crate::values::{Access, Streams};
use crate::{exit, experts, holds, interrupts, rms_norm};

/// An aborted call fails within a few ticks, unless other work is ahead of it on its stream.
const ABORTS_WITHIN: Duration = Duration::from_millis(100);

type Ends = (Py<Sender>, Py<Receiver>);

#[pyclass(frozen, module = "warpring._native")]
pub struct NativeGroup {
    pub group: Guarded<Communicator>,
    pub streams: Streams,
    hold: Option<Arc<FailureHold>>,
    matcher: Weak<Matcher>,
    member: Member,
    /// Apart from `group`, since channels are independent of the collectives. `None` once they have been ended.
    channels: Mutex<Option<(Arc<PairRings>, Vec<Ends>)>>,
}

impl NativeGroup {
    fn new(group: Communicator) -> Self {
        interrupts::overhear();
        let (gpu, hold, member) = (group.gpu(), group.hold(), group.member().clone());
        let channels = Some((group.rings().clone(), Vec::new())).into();
        let matcher = group.matcher().map_or(Weak::new(), Arc::downgrade);
        let group = Guarded::abandoned_by(group, |mut group| group.abort()).on(gpu);
        Self { group, streams: Streams::new(gpu), hold, matcher, member, channels }
    }

    fn rings(&self) -> Option<Arc<PairRings>> {
        lock(&self.channels).as_ref().map(|(rings, _)| rings.clone())
    }

    fn ends(&self, py: Python) -> Vec<Ends> {
        let channels = lock(&self.channels);
        channels.iter().flat_map(|(_, ends)| ends).map(|(to, from)| (to.clone_ref(py), from.clone_ref(py))).collect()
    }

    fn abort_channels(&self, py: Python) -> Outcome {
        let channels = self.group.refuse_forked().ok().and_then(|()| lock(&self.channels).take());
        let Some((rings, ends)) = channels else { return Ok(()) };
        py.detach(move || rings.end(true));
        ends.iter().try_for_each(|ends| abort_ends(py, ends))
    }

    /// Ends the collectives as a failure, and waits a moment for those that are queued. Reporting the failure tells the
    /// threads that are blocked behind it.
    fn give_up(group: &mut Communicator) {
        group.mesh().give_up();
        _ = within(ABORTS_WITHIN, "aborted collectives", || group.synchronize());
    }

    /// Of each wait for another rank.
    #[inline]
    fn limit(&self, timeout: Timeout) -> Duration {
        if self.streams.gpu().is_some() { timeout.on_gpu() } else { timeout.on_cpu() }
    }

    #[inline]
    fn perform(&self, py: Python, call: Call, operands: Operands, timeout: Timeout) -> Outcome {
        // SAFETY: the operands live through the call, and `Operands::run` keeps those on a GPU in stream order.
        operands.run(call, &self.streams, |tasks, stream| unsafe { self.submit(py, tasks, stream, timeout) })
    }

    /// # Safety
    /// As for `Communicator::submit`.
    #[inline]
    unsafe fn submit(&self, py: Python, tasks: &[Task], stream: &RawStream, timeout: Timeout) -> Outcome {
        let limit = self.limit(timeout);
        // SAFETY: the caller's promise.
        self.group.run(py, timeout.on_cpu(), |group| Ok(unsafe { group.submit(tasks, stream, limit) }?))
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
        timeout: Timeout,
    ) -> Outcome<Self> {
        waiting(py, &false.into(), || {
            let member = Member::new(name, place.0, place.1)?.with_global_ranks(global_ranks);
            let options = GroupOptions::on(usize::try_from(gpu).ok().map(Gpu::new).transpose()?)?;
            // A rank that never starts cannot be seen to die.
            Ok(Self::new(Communicator::join(member, options, timeout.on_gpu())?))
        })
    }

    /// The same ranks on a GPU, with no channels. It takes no place among that group's collectives.
    #[staticmethod]
    fn join_beside(py: Python, roster: &Roster, gpu: usize, may_hold: bool, timeout: Timeout) -> Outcome<Self> {
        waiting(py, &false.into(), || {
            let usual = GroupOptions::on(Some(Gpu::new(gpu)?))?;
            let options = GroupOptions { holds: usual.holds && may_hold, has_channels: false, ..usual };
            Ok(Self::new(Communicator::beside(&roster.0, "-gpu", options, timeout.on_gpu())?))
        })
    }

    /// A group on the CPU.
    #[staticmethod]
    fn of_survivors(py: Python, roster: &Roster, stalled: Vec<usize>, timeout: Timeout) -> Outcome<Self> {
        waiting(py, &false.into(), || {
            Ok(Self::new(Communicator::of_survivors(
                &roster.0,
                &stalled,
                0,
                GroupOptions::on(None)?,
                timeout.on_gpu(),
            )?))
        })
    }

    fn shrink(&self, py: Python, stalled: Vec<usize>, timeout: Timeout) -> Outcome<Self> {
        self.group.run(py, Duration::MAX, |group| {
            Ok(group.mesh().end_for_shrink(&stalled).map(|()| Self::give_up(group))?)
        })?;
        // The shrink waits for the stream, which may be behind one of their receives.
        self.abort_channels(py)?;
        let shrunk =
            self.group.run(py, Duration::MAX, |group| Ok(Self::new(group.shrink(&stalled, timeout.on_gpu())?)))?;
        self.abort(py).map(|()| shrunk)
    }

    fn split(&self, py: Python, color: Option<u32>, key: i64, timeout: Timeout) -> Outcome<Option<Self>> {
        self.group.run(py, timeout.on_cpu(), |group| Ok(group.split(color, key, timeout.on_gpu())?.map(Self::new)))
    }

    /// This rank, the number of ranks, and its GPU or -1.
    #[getter]
    fn place(&self) -> (usize, usize, i32) {
        (self.member.rank, self.member.size, self.streams.ordinal())
    }

    /// The ranks in the group that it was made from, and the last collective that they completed there.
    #[getter]
    fn origin(&self) -> (Vec<usize>, u64) {
        (self.member.old_ranks.clone(), self.member.last_completed)
    }

    /// It works once for each peer.
    fn channel(&self, py: Python, peer: usize, timeout: Timeout) -> Outcome<Ends> {
        self.group.refuse_forked()?;
        let (rings, gpu) = (self.rings().ok_or_else(closed_here)?, self.streams.gpu());
        let (to, from) = waiting(py, &false.into(), move || {
            Ok(rings.lend(peer, timeout.on_cpu(), |channel| {
                let (to, from) = channel.split();
                Ok((Sender::on(to, gpu)?, Receiver::on(from, gpu)?))
            })?)
        })?;
        let ends = (Py::new(py, to)?, Py::new(py, from)?);
        let listed =
            lock(&self.channels).as_mut().map(|(_, all)| all.push((ends.0.clone_ref(py), ends.1.clone_ref(py))));
        listed.map_or_else(|| abort_ends(py, &ends), Ok).map(|()| ends)
    }

    /// Logs a call on a pair's channel.
    fn note_transfer(&self, is_send: bool, peer: usize, bytes: usize) {
        lock(&self.channels)
            .iter()
            .for_each(|(rings, _)| rings.log().note(Act::transfer(is_send, Some(peer), 0, bytes)));
    }

    /// For a program that ends without closing the group. `None` leaves it to the exit status.
    fn end_unused_channels(&self, py: Python, has_failed: Option<bool>) {
        let Some(rings) = self.group.refuse_forked().ok().and_then(|()| self.rings()) else { return };
        match has_failed {
            Some(has_failed) => py.detach(move || rings.end(has_failed)),
            None => {
                rings.put_off_ending();
                exit::end_with_process(move |has_succeeded| rings.end(!has_succeeded));
            }
        }
    }

    fn run<'py>(&self, py: Python, call: Call, outputs: Side<'py>, inputs: Side<'py>, timeout: Timeout) -> Outcome {
        self.perform(py, call, Operands::new(outputs, inputs, &self.streams)?, timeout)
    }

    fn run_in_place(&self, call: Call, value: &Bound<PyAny>, is_written: bool, timeout: Timeout) -> Outcome {
        self.perform(value.py(), call, Operands::in_place(value, is_written, &self.streams)?, timeout)
    }

    /// A call on parts by rank. It says no, and does nothing, if an output overlaps another part.
    fn run_if_apart<'py>(
        &self,
        py: Python,
        call: Call,
        outputs: Vec<Bound<'py, PyAny>>,
        inputs: Vec<Bound<'py, PyAny>>,
        timeout: Timeout,
    ) -> Outcome<bool> {
        let mut operands = Operands::new((outputs, None), (inputs, None), &self.streams)?;
        if operands.separate(self.member.rank) {
            self.perform(py, call, operands, timeout).map(|()| true)
        } else {
            Ok(false)
        }
    }

    /// The same call for each output, or for none if one has a bad argument. With no inputs it works in place. It says
    /// no, and does nothing, if two of the calls share memory.
    fn run_all<'py>(
        &self,
        py: Python,
        call: Call,
        outputs: Vec<Bound<'py, PyAny>>,
        inputs: Option<Vec<Bound<'py, PyAny>>>,
        timeout: Timeout,
    ) -> Outcome<bool> {
        let apart = |(output, input)| Operands::new((vec![output], None), (vec![input], None), &self.streams);
        let all = match inputs {
            None => outputs.iter().map(|value| Operands::in_place(value, true, &self.streams)).collect::<Outcome<_>>(),
            Some(inputs) if inputs.len() == outputs.len() => outputs.into_iter().zip(inputs).map(apart).collect(),
            Some(inputs) => Err(invalid(format!("there are {} outputs and {} inputs", outputs.len(), inputs.len()))),
        }?;
        // SAFETY: as in `perform`.
        Operands::run_all(all, call, &self.streams, |tasks, stream| unsafe { self.submit(py, tasks, stream, timeout) })
    }

    /// Each entry is an array and a rank.
    fn send_recv<'py>(&self, py: Python, sends: Listed<'py>, receives: Listed<'py>, timeout: Timeout) -> Outcome {
        let (arrays, messages) = messages_of(sends, receives, &self.streams)?;
        let limit = self.limit(timeout);
        self.streams.run(py, &arrays, |stream| {
            // SAFETY: the arrays live through the call, and `Streams::run` keeps those on a GPU in stream order.
            self.group.run(py, timeout.on_cpu(), |group| Ok(unsafe { group.send_recv(&messages, stream, limit) }?))
        })
    }

    fn all_reduce_rms_norm<'py>(
        &self,
        x: &Bound<'py, PyAny>,
        residual: &Bound<'py, PyAny>,
        weight: &Bound<'py, PyAny>,
        eps: f32,
        timeout: Timeout,
    ) -> Outcome<Bound<'py, PyAny>> {
        rms_norm::run([x, residual, weight], eps, &self.streams, |norm, stream| {
            // SAFETY: the arrays live through the call, and `rms_norm::run` keeps those on a GPU in stream order.
            unsafe { self.submit(x.py(), &[Task::RmsNorm(*norm)], stream, timeout) }
        })
    }

    /// `how` is the sizes, whether it is a combine, and whether a dispatch zeroes the rows that none fills.
    fn switch<'py>(
        &self,
        how: experts::How,
        table: &Bound<'py, PyAny>,
        sides: [experts::Side<'py>; 2],
        timeout: Timeout,
    ) -> Outcome {
        experts::run(how, table, sides, &self.streams, |call, stream| {
            self.group.run(table.py(), timeout.on_cpu(), |group| {
                // SAFETY: the arrays live through the call, and `experts::run` keeps those on a GPU in stream order.
                Ok(unsafe { group.switch(call, stream, self.limit(timeout)) }?)
            })
        })
    }

    fn register(&self, py: Python, pool: &crate::pool::Pool, timeout: Timeout) -> Outcome {
        self.group.run(py, timeout.on_cpu(), |group| Ok(group.register(&pool.pool, timeout.on_gpu())?))
    }

    fn set_max_blocks(&self, py: Python, blocks: Option<u32>) -> Outcome {
        self.group.run(py, Duration::MAX, |group| Ok(group.set_max_blocks(blocks)?))
    }

    /// `verdict` is two 64-bit words, which the current stream has written.
    fn accept_verdict(&self, verdict: &Bound<PyAny>) -> Outcome {
        let (py, arrays) = (verdict.py(), [operand(verdict, Access::Read, &self.streams)?]);
        let span = span_of(&arrays[0]);
        self.streams.run(py, &arrays, |stream| {
            // SAFETY: `Streams::run` keeps the array in stream order.
            self.group.run(py, Duration::MAX, |group| Ok(unsafe { group.accept_verdict(span, stream) }?))
        })
    }

    fn roster(&self, py: Python) -> Outcome<Roster> {
        self.group.run(py, Duration::MAX, |group| Ok(Roster(group.mesh().clone())))
    }

    fn keep_step(&self, py: Python, is_before: bool) -> Outcome {
        self.group.run(py, Duration::MAX, |group| Ok(group.keep_step(is_before)?))
    }

    fn wait_mode(&self, py: Python) -> Outcome<Option<(String, &'static str)>> {
        self.group.run(py, Duration::MAX, |group| Ok(group.wait_mode().map(describe_wait)))
    }

    fn check(&self, py: Python) -> Outcome {
        self.group.run(py, Duration::MAX, |group| Ok(group.check()?))
    }

    fn synchronize(&self, py: Python, timeout: Timeout) -> Outcome {
        let waited =
            self.group.run(py, timeout.on_cpu(), |group| drain(group, timeout).and_then(|()| Ok(group.check()?)));
        self.streams.let_go();
        waited?;
        let (ends, is_open) = (self.ends(py), |(_, from): &&Ends| !from.get().is_closed());
        ends.iter().filter(is_open).try_for_each(|(to, from)| {
            to.get().synchronize(py, timeout).and_then(|()| from.get().synchronize(py, timeout))
        })
    }

    fn close(&self, py: Python, timeout: Timeout) -> Outcome {
        let closed = self
            .group
            .close(py, |mut group| drain(&mut group, timeout).inspect_err(|_| group.abort()))
            .and_then(|()| {
                self.group
                    .refuse_forked()
                    .map_or(Ok(()), |()| self.ends(py).iter().try_for_each(|(to, _)| to.get().close(py, timeout)))
            });
        closed.and(self.abort(py))
    }

    fn abort(&self, py: Python) -> Outcome {
        let aborted = self.group.close(py, |mut group| {
            self.matcher.upgrade().inspect(|matcher| end_messages(matcher));
            // A thread that is blocked behind one of its calls must hear of this before the stream goes on.
            if let Some(hold) = &self.hold {
                Self::give_up(&mut group);
                holds::tell_everyone(hold);
            }
            group.abort();
            Ok(())
        });
        aborted.and(self.abort_channels(py))
    }

    /// Whether a failure would be news to the program.
    fn is_unreported(&self) -> bool {
        self.hold.as_ref().is_some_and(|hold| !hold.was_reported())
    }

    /// For tests with no GPU. Gives the address of the words on which they play the kernel's part.
    #[cfg(debug_assertions)]
    fn rehearse_holding(&self, py: Python) -> Outcome<Option<usize>> {
        let Some(release) = warpring::bindings::Release::by_default()? else { return Ok(None) };
        let (holding, words) =
            self.group.run(py, Duration::MAX, |group| Ok(group.mesh().rehearse_holding(release)?))?;
        std::mem::forget(holding);
        Ok(Some(words))
    }
}

fn drain(group: &mut Communicator, timeout: Timeout) -> Outcome {
    within(timeout.on_cpu(), "queued collectives", || group.synchronize())
}

/// A thread that is blocked behind a receive must hear that it has failed before the stream goes on.
pub fn end_messages(matcher: &Matcher) {
    matcher.give_up();
    let holds = matcher.holds();
    let is_over = || holds.iter().any(|hold| hold.is_stalled()) || matcher.is_done().unwrap_or(true);
    _ = poll_until(ABORTS_WITHIN, || Ok(is_over().then_some(())));
    holds.iter().for_each(|hold| holds::tell_everyone(hold));
    matcher.abort();
}

fn abort_ends(py: Python, (to, from): &Ends) -> Outcome {
    to.get().abort(py).and(from.get().close(py))
}
