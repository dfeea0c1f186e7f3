//! Filling a value from the next message of several receivers.

use pyo3::prelude::*;
use warpring::bindings::AssemblyLeeway;

use crate::arguments::Timeout;
use crate::errors::{Outcome, invalid};
use crate::guarded::{Guarded, run_all};
use crate::readiness::unless_busy;
use crate::receiver::{Receiver, State};
use crate::taken::persist;
use crate::values::Wants;

/// The target, the timeout, whether it may cast, and whether the messages may be partial.
type Call<'py> = (Bound<'py, PyAny>, Timeout, bool, bool);

/// There is at least one.
#[pyclass(frozen, module = "warpring._native")]
pub struct Suppliers(Vec<Py<Receiver>>);

#[pymethods]
impl Suppliers {
    #[new]
    fn new(receivers: Vec<Py<Receiver>>) -> Outcome<Self> {
        if let Some((_, again)) =
            receivers.iter().enumerate().find(|(at, it)| receivers[..*at].iter().any(|to| to.is(it)))
        {
            return Err(invalid(format!("the consumer of `{}` is given twice", again.get().info.name)));
        }
        Ok(Self(receivers))
    }

    /// Gives the messages' tag. See `Receiver::__getitem__` for why it is a subscript.
    fn __getitem__(&self, call: Call) -> Outcome<Option<u64>> {
        let (target, timeout, casts, is_partial) = call;
        let (py, streams) = (target.py(), &self.0[0].get().streams);
        let states = Vec::from_iter(self.0.iter().map(|receiver| &receiver.get().state));
        states[0].refuse_forked()?;
        // Before the messages have come, so that the two sides' work overlaps.
        let mut wants = Wants::of(&target, streams)?;
        let (wanted, turns) = (std::mem::take(&mut wants.wanted), Guarded::turns(&states, py, timeout.on_cpu())?);
        let tag = streams.run(py, &wants.arrays, |stream| {
            run_all(&turns, |states: Vec<&mut State>| {
                let (mut assemblers, mut suppliers) = (vec![], vec![]);
                for state in states {
                    state.unborrowed(timeout)?;
                    suppliers.push(state.end.as_supplier(stream)?);
                    assemblers.push(&mut state.assembler);
                }
                let leeway = AssemblyLeeway { casts, is_partial };
                // SAFETY: the arrays live through the call, and `Streams::run` keeps those on a GPU in stream order.
                Ok(unsafe { assemblers[0].run(&mut suppliers, wanted, leeway, timeout.on_cpu()) }?)
            })
        })?;
        drop(turns);
        persist(py, || wants.mark_overwritten(py))?;
        Ok(tag)
    }

    /// The tag in a tuple, or `None` if some receiver has no message.
    fn attempt(&self, call: Call) -> Outcome<Option<(Option<u64>,)>> {
        let (target, timeout, casts, is_partial) = call;
        let py = target.py();
        for receiver in &self.0 {
            if !receiver.get().is_ready(py, false)? {
                return Ok(None);
            }
        }
        unless_busy(py, self.__getitem__((target, timeout.for_attempt(), casts, is_partial))).map(|tag| Some((tag,)))
    }
}
