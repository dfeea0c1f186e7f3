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

/// Lets `?` take both kinds of error where the interpreter's lock is not held.
pub struct Failure(pub PyErr);

pub type Outcome<T = ()> = Result<T, Failure>;

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

impl From<warpring::Error> for Failure {
    fn from(error: warpring::Error) -> Self {
        let error = crate::holds::first_cause(error);
        crate::holds::note_raised(&error);
        Self::unheard(error)
    }
}

impl Failure {
    /// For an error that the package may keep to itself, which therefore lets no held stream go.
    pub fn unheard(error: warpring::Error) -> Self {
        use warpring::Error as Cause;
        let text = error.to_string();
        Self(match error {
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
        })
    }
}

pub fn invalid(text: impl Into<String>) -> Failure {
    Failure(PyValueError::new_err(text.into()))
}
