//! What a native call fails with.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::exceptions::exception_of;
use crate::holds;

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
        Self(holds::raise(error))
    }
}

impl Failure {
    /// For an error that the package may keep to itself, which therefore lets no held stream go.
    pub fn unheard(error: warpring::Error) -> Self {
        Self(exception_of(error))
    }
}

pub fn invalid(text: impl Into<String>) -> Failure {
    Failure(PyValueError::new_err(text.into()))
}
