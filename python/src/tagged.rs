//! For the torch.distributed backend: tagged messages.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use warpring::Gpu;
use warpring::bindings::tagged;

use crate::arguments::Timeout;
use crate::errors::Outcome;
use crate::frameworks::stream_of;
use crate::group::NativeGroup;
use crate::guarded::{waiting, waiting_on};
use crate::keep_alive::{self, LentArrays};

/// A dense tensor's storage, its address, its length, its dtype's name, and for CUDA its GPU and the caller's stream.
type Tensor = (Py<PyAny>, u64, usize, PyBackedStr, Option<(usize, usize)>);

fn post(
    py: Python,
    matcher: &Arc<tagged::Matcher>,
    (storage, address, len, dtype, gpu): Tensor,
    call: impl FnOnce(tagged::Buffer) -> warpring::Result<Arc<tagged::Transfer>> + Send,
) -> Outcome<Transfer> {
    let owner = Box::new(LentArrays(vec![storage]));
    // SAFETY: the buffer keeps the storage, which PyTorch's users leave alone until its transfer has finished.
    let buffer = unsafe { tagged::Buffer::new(address, len, tagged::Element::named(&dtype)?, owner) }?;
    waiting(py, &false.into(), || {
        let buffer = match gpu {
            Some((ordinal, stream)) => buffer.on_gpu(Gpu::new(ordinal)?, &stream_of(stream))?,
            None => buffer,
        };
        Ok(Transfer { transfer: call(buffer)?, matcher: matcher.clone(), is_on_gpu: gpu.is_some() })
    })
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Matcher(Arc<tagged::Matcher>);

#[pymethods]
impl Matcher {
    #[new]
    fn new(py: Python, group: &NativeGroup) -> Outcome<Self> {
        group.group.run(py, Duration::MAX, |group| Ok(Self(group.matcher()?.clone())))
    }

    fn send(&self, py: Python, tensor: Tensor, to: usize, tag: i64) -> Outcome<Transfer> {
        post(py, &self.0, tensor, |buffer| self.0.send(buffer, to, tag as u64))
    }

    fn recv(
        &self,
        py: Python,
        tensor: Tensor,
        from: Option<usize>,
        tag: i64,
        own_gpu: Option<usize>,
    ) -> Outcome<Transfer> {
        post(py, &self.0, tensor, |buffer| self.0.recv(buffer, from, tag as u64, own_gpu))
    }

    /// Raises what has ended every transfer, if anything has.
    fn check(&self) -> Outcome {
        Ok(self.0.check()?)
    }

    fn has_failed(&self) -> bool {
        self.0.check().is_err()
    }

    fn close(&self, py: Python, timeout: Timeout) -> Outcome<bool> {
        waiting(py, &false.into(), || Ok(self.0.close(timeout.on_cpu())))
    }

    fn abort(&self, py: Python) {
        py.detach(|| self.0.abort());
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
    fn is_finished(&self) -> bool {
        self.transfer.outcome().is_some()
    }

    /// The rank at its other end, or `None` if it has not finished. It raises the failure.
    fn outcome(&self, py: Python) -> Outcome<Option<usize>> {
        self.transfer.let_go();
        keep_alive::drop_returned(py);
        Ok(self.transfer.outcome().cloned().transpose()?)
    }

    /// Says whether it has finished. It has if `is_final`, since running out of time then ends the group.
    fn wait(&self, py: Python, timeout: Timeout, is_final: bool) -> Outcome<bool> {
        if !self.is_finished() {
            waiting_on(py, self.is_on_gpu, &false.into(), || {
                let is_late = !self.matcher.wait(&self.transfer, timeout.on_cpu())? && is_final;
                Ok(if is_late { self.matcher.time_out(&self.transfer, timeout.on_cpu()) } else { Ok(()) }?)
            })?;
        }
        Ok(self.is_finished())
    }

    /// Waits for it alone, with no limit.
    fn watch(&self, py: Python) -> Outcome {
        waiting(py, &false.into(), || Ok(self.transfer.wait(Duration::MAX).map(drop)?))
    }
}
