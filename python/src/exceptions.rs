//! From the crate's errors to exceptions.

use pyo3::exceptions::{
    PyConnectionRefusedError, PyFileExistsError, PyMemoryError, PyOSError, PyRuntimeError, PyTimeoutError, PyValueError,
};
use pyo3::prelude::*;
use pyo3::{PyErrArguments, PyTypeInfo, create_exception};

create_exception!(warpring, Error, PyRuntimeError, "A failure that no built-in exception describes.");
create_exception!(warpring, Closed, Error, "The ring was closed, and all that it held has been received.");
create_exception!(
    warpring,
    PeerDied,
    Error,
    "The peer exited without closing, or gave up. In a group, `rank` says which."
);
create_exception!(warpring, Mismatch, Error, "The next message is not the one that was asked for, or ranks disagree.");

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    let py = module.py();
    module.add("Error", Error::type_object(py))?;
    module.add("Closed", Closed::type_object(py))?;
    PeerDied::type_object(py).setattr("rank", py.None())?;
    module.add("PeerDied", PeerDied::type_object(py))?;
    module.add("Mismatch", Mismatch::type_object(py))
}

/// It becomes the exception itself, once there is an interpreter to make that.
struct Death {
    text: String,
    rank: Option<usize>,
}

impl PyErrArguments for Death {
    fn arguments(self, py: Python) -> Py<PyAny> {
        let error = PeerDied::new_err(self.text).into_value(py).into_any();
        _ = error.setattr(py, "rank", self.rank);
        error
    }
}

pub fn exception_of(error: warpring::Error) -> PyErr {
    use warpring::Error as Cause;
    let text = error.to_string();
    match error {
        Cause::Closed { .. } => Closed::new_err(text),
        Cause::PeerDied { rank, .. } => PeerDied::new_err(Death { text, rank }),
        Cause::Mismatch { .. } | Cause::Disagreement { .. } => Mismatch::new_err(text),
        Cause::TimedOut { .. } => PyTimeoutError::new_err(text),
        Cause::Invalid { .. } | Cause::Limit { .. } => PyValueError::new_err(text),
        Cause::OutOfMemory { .. } => PyMemoryError::new_err(text),
        Cause::NameInUse { .. } => PyFileExistsError::new_err(text),
        Cause::Refused { .. } => PyConnectionRefusedError::new_err(text),
        Cause::Os { .. } => PyOSError::new_err(text),
        Cause::Interrupted => Error::new_err("an earlier call was interrupted inside a message, which is final"),
        _ => Error::new_err(text),
    }
}
