//! For the torch.distributed backend: news of a group's ranks, and the folder in which they meet.

use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use warpring::bindings::{Act, Kind, Mesh, Name, Open, Waiting};

use crate::arguments::Timeout;
use crate::errors::{Failure, Outcome, invalid};
use crate::guarded::waiting;
use crate::sync::lock;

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

    fn describe(&self, description: &str) {
        self.0.describe(description);
    }

    /// Logs a collective that another library carries.
    fn remote_collective(&self, name: &str, bytes: usize) -> Outcome<RemoteCall> {
        let kind = Kind::ALL.iter().find(|&&(_, known)| known == name).ok_or_else(|| invalid("no such collective"))?;
        Ok(RemoteCall::new(&self.0, Act::remote_collective(kind.0, bytes)))
    }

    fn remote_transfer(&self, is_send: bool, global_rank: usize, tag: i64, bytes: usize) -> RemoteCall {
        RemoteCall::new(&self.0, Act::remote_transfer(is_send, global_rank, tag, bytes))
    }

    /// It takes no place in the order of the collectives.
    fn barrier(&self, py: Python, timeout: Timeout) -> Outcome {
        waiting(py, &false.into(), || Ok(self.0.barrier_apart(timeout.on_cpu())?))
    }
}

/// A call between machines in a group's log. Inside a `with`, this rank counts as waiting for it.
#[pyclass(frozen, module = "warpring._native")]
pub struct RemoteCall {
    entry: Open,
    waiting: Mutex<Vec<Waiting>>,
}

impl RemoteCall {
    fn new(mesh: &Mesh, act: Act) -> Self {
        Self { entry: mesh.log().begin(act), waiting: Mutex::default() }
    }
}

#[pymethods]
impl RemoteCall {
    fn finish(&self) {
        self.entry.finish();
    }

    fn __enter__(&self) {
        lock(&self.waiting).extend(self.entry.wait_for_other_machines());
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<PyAny>) {
        lock(&self.waiting).pop();
    }
}
