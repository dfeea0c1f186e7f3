//! For the torch.distributed backend: news of a group's ranks, and the folder in which they meet.

use std::path::PathBuf;

use pyo3::prelude::*;
use warpring::bindings::{Mesh, Name};

use crate::arguments::Timeout;
use crate::errors::{Failure, Outcome};
use crate::guarded::waiting;

/// Where names without a `/` live. It is made if it is missing.
#[pyfunction]
pub fn folder_of_names() -> Outcome<PathBuf> {
    Ok(Name::directory()?)
}

/// What any thread may ask of a group, even while another is in a collective. It keeps the connections open.
#[pyclass(frozen, module = "warpring._native")]
pub struct Roster(pub Mesh);

#[pymethods]
impl Roster {
    /// Raises the first failure or death that any rank has seen.
    fn check(&self) -> Outcome {
        self.0.first_cause().map_or(Ok(()), |error| Err(Failure::unheard(error)))
    }

    /// Raises the first cause if that rank is no longer in the group.
    fn check_member(&self, rank: usize) -> Outcome {
        self.0.departure_of(rank).map_or(Ok(()), |error| Err(Failure::unheard(error)))
    }

    /// Raises the first cause if that rank's process has ended.
    fn check_process(&self, py: Python, rank: usize) -> Outcome {
        py.detach(|| self.0.exit_of(rank)).map_or(Ok(()), |error| Err(Failure::unheard(error)))
    }

    /// It takes no place in the order of the collectives.
    fn barrier(&self, py: Python, timeout: Timeout) -> Outcome {
        waiting(py, &false.into(), || Ok(self.0.barrier_apart(timeout.on_cpu())?))
    }
}
