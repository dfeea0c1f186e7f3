//! Which stream a call goes on, and keeping its arrays until that stream is done with them.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use foldhash::HashMap;
use pyo3::intern;
use pyo3::prelude::*;
use warpring::bindings::{Progress, chain_streams, fork_generation};
use warpring::{Gpu, RawStream};

use super::read::Export;
use super::{Access, Array, Class};
use crate::arguments::ordinal_of;
use crate::errors::Outcome;
use crate::frameworks::{Stream, cupy_stream, current_stream, helper, stream_of};
use crate::keep_alive::KeepAlive;
use crate::sync::lock;
use crate::taken::persist;

/// With more arrays than this it pays to notice those that share their storage with the one before.
const FEW_ARRAYS: usize = 8;

/// One end's or group's use of its GPU's streams. On the CPU every stream is 0.
pub struct Streams {
    gpu: Option<Gpu>,
    generation: u64,
    /// A stream on which the caller keeps its arrays itself.
    left_to_caller: OnceLock<usize>,
    /// No Python code runs while it is locked, not even a destructor.
    state: Mutex<State>,
    kept: KeepAlive,
}

#[derive(Default)]
struct State {
    torch_streams: HashMap<usize, Py<PyAny>>,
    /// A CuPy stream goes with its last reference, and the end may come back to it.
    cupy_streams: HashMap<usize, Py<PyAny>>,
    /// A graph may be replayed at any time.
    captured: Vec<Py<PyAny>>,
}

impl Streams {
    pub fn new(gpu: Option<Gpu>) -> Self {
        Self {
            gpu,
            generation: fork_generation(),
            left_to_caller: OnceLock::new(),
            state: Mutex::default(),
            kept: KeepAlive::default(),
        }
    }

    /// PyTorch's allocator would keep each block that a loop drops until the GPU had caught up.
    pub fn leave_to_caller(&self, stream: usize) {
        _ = self.left_to_caller.set(stream);
    }

    pub fn gpu(&self) -> Option<Gpu> {
        self.gpu
    }

    pub fn ordinal(&self) -> i32 {
        ordinal_of(self.gpu)
    }

    #[inline]
    pub fn current(&self, py: Python) -> PyResult<usize> {
        let Some(gpu) = self.gpu.filter(|_| self.generation == fork_generation()) else { return Ok(0) };
        current_stream(py, gpu).map(|stream| self.keep(stream))
    }

    #[inline]
    fn keep(&self, (handle, owner): Stream) -> usize {
        owner.inspect(|owner| {
            _ = lock(&self.state).cupy_streams.entry(handle).or_insert_with(|| owner.clone().unbind())
        });
        handle
    }

    /// Runs `work` on the stream that suits `arrays`, and then moves what it wrote into the caller's own arrays.
    /// Whether or not it fails, their memory is not reused before the queued work has run.
    #[inline]
    pub fn run<R>(&self, py: Python, arrays: &[Array], work: impl FnOnce(&RawStream) -> Outcome<R>) -> Outcome<R> {
        let write_back = |done| Ok(persist(py, || arrays.iter().try_for_each(Array::write_back)).map(|()| done)?);
        let Some(gpu) = self.gpu.filter(|_| self.generation == fork_generation()) else {
            return work(&stream_of(0)).and_then(write_back);
        };
        let has =
            |wanted: fn(Class) -> bool| arrays.iter().any(|array| array.placement.gpu.is_some() && wanted(array.class));
        // Each framework's arrays were written on its own stream, and will be read there.
        let cupy = has(|class| class == Class::CuPy)
            .then(|| cupy_stream(py, gpu).map(|stream| self.keep(stream)))
            .transpose()?;
        let own = match cupy {
            Some(cupy) if !has(|class| class != Class::CuPy) => cupy,
            _ => self.current(py)?,
        };
        let other = cupy.filter(|&cupy| cupy != own);
        let chain = |earlier, later| chain_streams(gpu, &stream_of(earlier), &stream_of(later));
        other.map(|other| chain(other, own)).transpose()?;
        let done = work(&stream_of(own));
        let joined = other.map(|other| chain(own, other)).transpose();
        let done = done.and_then(|done| Ok(joined.map(|_| done)?)).and_then(write_back);
        let protected = persist(py, || Ok(self.protect(py, gpu, arrays, own, other)?));
        done.and_then(|done| Ok(protected.map(|()| done)?))
    }

    /// PyTorch's allocator is told of the use. Every other array is held until the stream has passed it.
    fn protect(&self, py: Python, gpu: Gpu, arrays: &[Array], own: usize, other: Option<usize>) -> Outcome {
        self.let_go();
        if self.left_to_caller.get() == Some(&own) {
            return Ok(());
        }
        let (mut held, mut covered, mut torch_stream, mut last_storage) = (Vec::new(), 0..0, None, None);
        for array in arrays.iter().filter(|array| array.placement.gpu == Some(gpu.ordinal())) {
            if array.class != Class::Tensor {
                let export = if let Export::Object(export) = &array.export { Some(export) } else { None };
                let owners = [Some(&array.value), export, array.stand_in.as_ref().map(|dense| &dense.value)];
                held.extend(owners.into_iter().flatten().map(|owner| owner.clone().unbind()));
            } else if !matches!(array.access, Access::New | Access::Lent)
                && array.leaf().len > 0
                && !covered.contains(&array.placement.address)
            {
                let storage = array.value.call_method0(intern!(py, "untyped_storage"))?;
                // Views of one buffer often come in a row.
                if last_storage.replace(storage.clone()).is_some_and(|last| last.is(&storage)) {
                    covered = if arrays.len() > FEW_ARRAYS { range_of(&storage)? } else { 0..0 };
                    continue;
                }
                // Memory from DLPack or from another process is not the allocator's, and cannot be resized.
                if storage.call_method0(intern!(py, "resizable"))?.is_truthy()? {
                    let stream = torch_stream.take().map_or_else(|| self.torch_stream(py, own), Ok)?;
                    array.value.call_method1(intern!(py, "record_stream"), (&*torch_stream.insert(stream),))?;
                } else {
                    held.push(storage.clone().unbind());
                }
            }
        }
        for stream in [own].into_iter().chain(other).filter(|_| !held.is_empty()) {
            let (progress, held) =
                (Progress::mark(gpu, &stream_of(stream))?, held.iter().map(|held| held.clone_ref(py)));
            match progress {
                Some(progress) => self.kept.until(progress, held.collect()),
                None => lock(&self.state).captured.extend(held),
            }
        }
        Ok(())
    }

    fn torch_stream(&self, py: Python, handle: usize) -> PyResult<Py<PyAny>> {
        if let Some(stream) = lock(&self.state).torch_streams.get(&handle) {
            return Ok(stream.clone_ref(py));
        }
        let stream = helper!(py, "tensors", "current_stream_object").call1((self.ordinal(),))?.unbind();
        lock(&self.state).torch_streams.entry(handle).or_insert_with(|| stream.clone_ref(py));
        Ok(stream)
    }

    /// Drops the arrays whose calls have run.
    #[inline]
    pub fn let_go(&self) {
        if self.generation == fork_generation() {
            self.kept.let_go();
        }
    }
}

fn range_of(storage: &Bound<PyAny>) -> PyResult<Range<u64>> {
    let py = storage.py();
    let start: u64 = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
    Ok(start..start + storage.call_method0(intern!(py, "nbytes"))?.extract::<u64>()?)
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.let_go();
    }
}
