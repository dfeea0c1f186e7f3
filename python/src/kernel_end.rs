//! An end that the user's kernels drive.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use warpring::bindings::{self, Consumer, MappingGuard, Part, Producer};
use warpring::{Gpu, RingConfig};

use crate::arguments::Timeout;
use crate::errors::Outcome;
use crate::guarded::{Guarded, waiting_on, within};
use crate::slot::Slot;

/// Some 70 years, which leaves `warpring.triton` room for its bias.
const LONGEST_WAIT: Duration = Duration::from_nanos(1 << 61);

pub enum End {
    Producer(Producer),
    Consumer(Consumer),
}

macro_rules! either {
    ($end:expr, $each:ident => $call:expr) => {
        match $end {
            End::Producer($each) => $call,
            End::Consumer($each) => $call,
        }
    };
}

#[pyclass(frozen, module = "warpring._native")]
pub struct KernelEnd {
    end: Guarded<End>,
    gpu: Gpu,
}

impl KernelEnd {
    /// Takes the end out of `state`, which is closed then. If `prepare` refuses, it stays.
    pub fn take<T: Send>(
        py: Python,
        (state, gpu): (&Guarded<T>, usize),
        prepare: impl FnOnce(&mut T, Gpu) -> Outcome + Send,
        hand_over: impl FnOnce(T, Gpu) -> warpring::Result<End> + Send,
    ) -> Outcome<Self> {
        let gpu = Gpu::new(gpu)?;
        let turn = state.turn(py, Duration::MAX)?;
        turn.run(|state| prepare(state, gpu))?;
        let end = turn.finish(|state| Ok(hand_over(state, gpu)?))?;
        Ok(Self { end: Guarded::abandoned_by(end, abort).on(Some(gpu)), gpu })
    }

    /// A producer goes to `close` once its kernels are done.
    fn finish(
        &self,
        py: Python,
        timeout: Timeout,
        close: impl FnOnce(bindings::Producer) -> Outcome + Send,
    ) -> Outcome {
        self.end.close(py, |end| match end {
            End::Consumer(_) => Ok(()),
            End::Producer(end) => match self.await_gpu(timeout.on_cpu()) {
                Ok(()) => close(end),
                failed => failed.inspect_err(|_| end.abort()),
            },
        })
    }

    fn await_gpu(&self, timeout: Duration) -> Outcome {
        within(timeout, "the kernels on its GPU", || bindings::await_all_work(self.gpu))
    }
}

fn abort(end: End) {
    if let End::Producer(end) = end {
        end.abort();
    }
}

#[pymethods]
impl KernelEnd {
    /// It keeps the ring's memory, so that a launch after the close harms nothing.
    fn config(&self, py: Python, timeout: Timeout) -> Outcome<Slot> {
        let kept: Arc<(RingConfig, MappingGuard)> = Arc::new(self.end.run(py, Duration::MAX, |end| {
            either!(end, end => {
                end.set_timeout(timeout.on_gpu().min(LONGEST_WAIT));
                Ok(end.kernel()?.kept_config()?)
            })
        })?);
        let part = Part::Host { address: &raw const kept.0 as usize, len: size_of::<RingConfig>() };
        Ok(bindings::Slot { part, guard: kept, lease: None }.into())
    }

    fn check(&self, py: Python) -> Outcome {
        self.end.run(py, Duration::MAX, |end| Ok(either!(end, end => end.kernel()?.check())?))
    }

    /// Other threads can use the end meanwhile, so one of them can close it and so stop its kernels.
    fn synchronize(&self, py: Python, timeout: Timeout) -> Outcome {
        self.end.refuse_forked()?;
        let waited = waiting_on(py, true, &false.into(), || self.await_gpu(timeout.on_cpu()));
        waited.and_then(|()| self.check(py))
    }

    fn consumers(&self, py: Python) -> Outcome<usize> {
        self.end.run(py, Duration::MAX, |end| Ok(if let End::Producer(end) = end { end.consumers() } else { 0 }))
    }

    fn wait_for_consumers(&self, py: Python, count: usize, timeout: Timeout) -> Outcome {
        self.end.run(py, timeout.on_cpu(), |end| match end {
            End::Producer(end) => Ok(end.wait_for_consumers(count, timeout.on_cpu())?),
            End::Consumer(_) => Ok(()),
        })
    }

    fn close(&self, py: Python, timeout: Timeout) -> Outcome {
        self.finish(py, timeout, |end| Ok(end.close(timeout.on_close())?))
    }

    /// As `Sender::close_at_exit`.
    fn close_at_exit(&self, py: Python, timeout: Timeout) -> Outcome {
        self.finish(py, timeout, |end| crate::exit::close_with_process(end, timeout.on_close(), true, ()))
    }

    fn abort(&self, py: Python) -> Outcome {
        self.end.close(py, |end| {
            abort(end);
            Ok(())
        })
    }
}
