//! Plain arguments from Python, as the crate's types.

use std::time::Duration;

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use warpring::bindings::{Drive, gpu_of};
use warpring::{Gpu, Handles, RingInfo, RingSpec, StreamOptions, Wait};

use crate::errors::{Outcome, invalid};

/// Nothing can interrupt a program that waits behind a GPU's wait, so that one always has a limit.
const LONGEST_GPU_WAIT: Duration = Duration::from_secs(600);

/// Seconds, or `None` for as long as the peer lives.
#[derive(Clone, Copy)]
pub struct Timeout {
    limit: Option<Duration>,
    /// The CPU waits for nothing, and the limit is for work on a GPU.
    pub is_attempt: bool,
}

impl<'py> FromPyObject<'_, 'py> for Timeout {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match value.extract::<Option<f64>>()? {
            None => Ok(Self::NONE),
            Some(seconds @ 0.0..) => {
                Ok(Self { limit: Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)), ..Self::NONE })
            }
            Some(seconds) => Err(invalid(format!("a timeout must be None or at least 0 seconds, not {seconds}")).0),
        }
    }
}

impl Timeout {
    pub const NONE: Self = Self { limit: None, is_attempt: false };

    pub fn for_attempt(self) -> Self {
        Self { is_attempt: true, ..self }
    }

    pub fn at_least(self, least: Duration) -> Self {
        Self { limit: self.limit.map(|limit| limit.max(least)), is_attempt: false }
    }

    pub fn on_cpu(self) -> Duration {
        if self.is_attempt { Duration::ZERO } else { self.limit.unwrap_or(Duration::MAX) }
    }

    /// For a consumer that may never come.
    pub fn on_close(self) -> Duration {
        self.limit.unwrap_or(Duration::from_secs(60))
    }

    pub fn on_gpu(self) -> Duration {
        self.limit.unwrap_or(LONGEST_GPU_WAIT)
    }
}

#[pyfunction]
pub fn whole_number(what: &str, value: &Bound<PyAny>) -> PyResult<u64> {
    value.extract().map_err(|error: PyErr| match error.is_instance_of::<PyOverflowError>(value.py()) {
        true => invalid(format!("{what} must be from 0 to 2**64 - 1, not {value}")).0,
        false => PyTypeError::new_err(format!("{what} must be an integer, not {value:?}")),
    })
}

pub struct Tag(pub Option<u64>);

impl<'py> FromPyObject<'_, 'py> for Tag {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        (!value.is_none()).then(|| whole_number("a tag", &value)).transpose().map(Self)
    }
}

/// Slots, slot bytes, GPU, handles, broadcast, and whether other users are admitted.
pub type Spec = (Option<usize>, Option<usize>, Option<usize>, Option<String>, bool, bool);

pub fn spec_of((slots, slot_bytes, gpu, handles, broadcast, any_user): Spec) -> Outcome<RingSpec> {
    let mut spec = RingSpec::new();
    spec = slots.map_or(spec, |slots| spec.slots(slots));
    spec = slot_bytes.map_or(spec, |bytes| spec.slot_bytes(bytes));
    spec = gpu.map_or(spec, |ordinal| spec.gpu(ordinal));
    spec = match handles.as_deref() {
        None => spec,
        Some("vmm") => spec.handles(Handles::Vmm),
        Some("ipc") => spec.handles(Handles::Ipc),
        Some(other) => return Err(invalid(format!("handles must be 'vmm' or 'ipc', not '{other}'"))),
    };
    spec = if broadcast { spec.broadcast() } else { spec };
    Ok(if any_user { spec.allow_other_users() } else { spec })
}

/// Where an end runs: an ordinal, -1 for the CPU, or `None` for wherever its ring is.
#[derive(Clone, Copy)]
pub struct Place(Option<Option<Gpu>>);

impl Place {
    /// Before the ring is touched, since an end that cannot reach its GPU, or has a bad setting, would end the ring.
    pub fn new(device: Option<i32>) -> Outcome<Self> {
        warpring::bindings::Release::by_default()?;
        let gpu = |ordinal: i32| usize::try_from(ordinal).ok().map(Gpu::new).transpose();
        Ok(Self(device.map(gpu).transpose()?))
    }

    pub fn gpu_for(self, info: &RingInfo) -> Outcome<Option<Gpu>> {
        Ok(self.0.map_or_else(|| gpu_of(info), Ok)?)
    }
}

pub fn drive_on(gpu: Option<Gpu>) -> Drive {
    gpu.map_or(Drive::Cpu, |gpu| Drive::Stream(gpu, StreamOptions::new()))
}

/// The CPU is -1.
pub fn ordinal_of(gpu: Option<Gpu>) -> i32 {
    gpu.map_or(-1, |gpu| gpu.ordinal() as i32)
}

/// What never changes about an end.
#[pyclass(frozen, get_all, module = "warpring._native")]
#[derive(Clone)]
pub struct EndInfo {
    pub name: String,
    pub slots: usize,
    pub slot_bytes: usize,
    pub description: String,
    pub gpu: i32,
    /// The CPU cannot see a GPU ring's slots, so there "in place" is a copy.
    pub sees_slots: bool,
}

impl EndInfo {
    pub fn new(info: &RingInfo, gpu: Option<Gpu>) -> Self {
        let (name, slots, slot_bytes) = (info.name().into(), info.slots(), info.slot_bytes());
        let sees_slots = gpu.is_some() || info.gpu_uuid().is_none();
        Self { name, slots, slot_bytes, description: info.to_string(), gpu: ordinal_of(gpu), sees_slots }
    }
}

pub fn describe_wait((wait, why): (Wait, &'static str)) -> (String, &'static str) {
    (format!("{wait:?}").to_lowercase(), why)
}
