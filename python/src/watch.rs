//! Lets Python end a native wait for a reason that only it can see, such as a report in PyTorch's store.

use std::cell::RefCell;

use pyo3::prelude::*;

thread_local!(static CHECK: RefCell<Option<Py<PyAny>>> = const { RefCell::new(None) });

/// Calls `work`. Each long native wait in it calls `check` now and then, and ends with what that raises.
#[pyfunction]
pub fn watching<'py>(check: Py<PyAny>, work: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let outer = CHECK.replace(Some(check));
    let outcome = work.call0();
    CHECK.set(outer);
    outcome
}

/// What this thread's check raises, if it has one.
pub fn objection() -> Option<PyErr> {
    // Taken out, since the check may itself wait.
    let check = CHECK.take()?;
    let raised = Python::attach(|py| check.call0(py).map(drop).err());
    CHECK.set(Some(check));
    raised
}
