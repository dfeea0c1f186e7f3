//! For the torch.distributed backend: tagged messages.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use warpring::Gpu;
use warpring::bindings::{Progress, tagged};

use crate::arguments::Timeout;
use crate::errors::Outcome;
use crate::frameworks::stream_of;
use crate::group::{NativeGroup, end_messages};
use crate::guarded::{waiting, waiting_on, within};
use crate::keep_alive::{self, KeepAlive, LentArrays};

/// A dense tensor's storage, its address, its length, its dtype's name, whether it stands in for a strided one, and for
/// CUDA its GPU and the caller's stream.
type Tensor = (Py<PyAny>, u64, usize, PyBackedStr, bool, Option<(usize, usize)>);

/// A transfer's storage. One on a GPU is kept until the work that was queued on it has run.
struct Storage(Vec<Py<PyAny>>, Option<(Progress, Arc<KeepAlive>)>);

impl Drop for Storage {
    fn drop(&mut self) {
        match (std::mem::take(&mut self.0), self.1.take()) {
            (arrays, Some((mark, kept))) => kept.until(mark, arrays),
            (arrays, None) => drop(LentArrays(arrays)),
        }
    }
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Matcher(Arc<tagged::Matcher>, Arc<KeepAlive>);

impl Matcher {
    fn post(
        &self,
        py: Python,
        (storage, address, len, dtype, is_stand_in, gpu): Tensor,
        call: impl FnOnce(tagged::Buffer) -> warpring::Result<Arc<tagged::Transfer>> + Send,
    ) -> Outcome<Transfer> {
        // SAFETY: the buffer keeps the storage, which PyTorch's users leave alone until they have waited.
        let mut buffer = unsafe { tagged::Buffer::new(address, len, tagged::Element::named(&dtype)?) }?;
        buffer.is_stand_in = is_stand_in;
        waiting(py, &false.into(), || {
            let buffer = match gpu {
                Some((ordinal, stream)) => buffer.on_gpu(Gpu::new(ordinal)?, &stream_of(stream))?,
                None => buffer,
            };
            let buffer = buffer.owned_by(|mark| Storage(vec![storage], mark.map(|mark| (mark, self.1.clone()))));
            Ok(Transfer { transfer: call(buffer)?, matcher: self.0.clone(), is_on_gpu: gpu.is_some() })
        })
        .inspect(|_| self.1.let_go())
    }
}

#[pymethods]
impl Matcher {
    #[new]
    fn new(py: Python, group: &NativeGroup) -> Outcome<Self> {
        group.group.run(py, Duration::MAX, |group| Ok(Self(group.matcher()?.clone(), Arc::default())))
    }

    fn set_timeout(&self, timeout: Timeout) {
        self.0.set_timeout(timeout.on_gpu());
    }

    fn send(&self, py: Python, tensor: Tensor, to: usize, tag: i64) -> Outcome<Transfer> {
        self.post(py, tensor, |buffer| self.0.send(buffer, to, tag as u64))
    }

    fn recv(
        &self,
        py: Python,
        tensor: Tensor,
        from: Option<usize>,
        tag: i64,
        own_gpu: Option<usize>,
    ) -> Outcome<Transfer> {
        self.post(py, tensor, |buffer| self.0.recv(buffer, from, tag as u64, own_gpu))
    }

    /// Raises what has ended every transfer, if anything has.
    fn check(&self, py: Python) -> Outcome {
        Ok(py.detach(|| self.0.check())?)
    }

    fn has_failed(&self) -> bool {
        self.0.has_failed()
    }

    /// Waits for the transfers that are queued on a GPU.
    fn synchronize(&self, py: Python, timeout: Timeout) -> Outcome {
        waiting_on(py, true, &false.into(), || within(timeout.on_cpu(), "queued transfers", || self.0.synchronize()))
    }

    /// `abort` must follow, which frees what is left.
    fn close(&self, py: Python, timeout: Timeout) -> Outcome<bool> {
        waiting_on(py, true, &false.into(), || Ok(self.0.close(timeout.on_cpu())?))
    }

    fn abort(&self, py: Python) {
        py.detach(|| end_messages(&self.0));
    }
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Transfer {
    transfer: Arc<tagged::Transfer>,
    matcher: Arc<tagged::Matcher>,
    is_on_gpu: bool,
}

#[pymethods]
impl Transfer {
    fn is_captured(&self) -> bool {
        self.transfer.is_captured()
    }

    fn has_run(&self, py: Python) -> Outcome<bool> {
        let has_run = || self.matcher.has_run(&self.transfer);
        Ok(if self.is_on_gpu { py.detach(has_run) } else { has_run() }?)
    }

    /// The rank at its other end, or `None` if it has not finished. It raises the failure.
    fn outcome(&self, py: Python) -> Outcome<Option<usize>> {
        self.transfer.let_go();
        keep_alive::drop_returned(py);
        Ok(self.transfer.outcome().cloned().transpose()?)
    }

    /// Says whether it has run, or `stream` has been put behind it. If `is_final`, running out of time ends the group.
    fn wait(&self, py: Python, stream: Option<usize>, timeout: Timeout, is_final: bool) -> Outcome<bool> {
        if !self.is_on_gpu && self.transfer.outcome().is_some() {
            return Ok(true);
        }
        let (Self { transfer, matcher, .. }, stream, timeout) = (self, stream.map(stream_of), timeout.on_cpu());
        waiting_on(py, self.is_on_gpu, &false.into(), || {
            let is_in_time = matcher.wait(transfer, stream.as_ref(), timeout)?;
            if is_in_time || !is_final {
                return Ok(is_in_time);
            }
            matcher.time_out(transfer, timeout)?;
            Ok(matcher.wait(transfer, stream.as_ref(), timeout)?)
        })
    }

    /// Makes `stream`'s work so far a part of it.
    fn extend(&self, stream: usize) -> Outcome {
        Ok(self.transfer.note_queued(&stream_of(stream))?)
    }

    /// Waits for it alone until it has run, with no limit.
    fn watch(&self, py: Python) -> Outcome {
        waiting(py, &false.into(), || Ok(self.matcher.watch(&self.transfer)?))
    }
}
