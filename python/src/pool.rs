//! Pools and loans, and the allocator through which PyTorch takes memory from a pool.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use warpring::bindings::{self, ElementType, Leaf, LeafKind, Part};
use warpring::{Gpu, MemoryPool, PoolBuffer};

use crate::arguments::{Timeout, ordinal_of};
use crate::errors::{Outcome, invalid};
use crate::guarded::{waiting, waiting_on};
use crate::keep_alive;
use crate::slot::Slot;
use crate::sync::lock;
use crate::values::view;

thread_local! {
    /// The pools whose `with` blocks this thread is in, outermost first.
    static ENTERED: RefCell<Vec<(Option<Gpu>, MemoryPool)>> = const { RefCell::new(Vec::new()) };
}

/// What PyTorch has taken, by its address.
static TORCH_BUFFERS: Mutex<BTreeMap<u64, PoolBuffer>> = Mutex::new(BTreeMap::new());

fn settle_loans(py: Python) {
    py.detach(|| bindings::settle_loans(usize::MAX));
    keep_alive::drop_all_passed(py);
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Pool {
    pub pool: MemoryPool,
    gpu: Option<Gpu>,
}

#[pymethods]
impl Pool {
    #[new]
    fn new(py: Python, gpu: i32) -> Outcome<Self> {
        let gpu = py.detach(|| usize::try_from(gpu).ok().map(Gpu::new).transpose())?;
        Ok(Self { pool: gpu.as_ref().map_or_else(MemoryPool::on_host, MemoryPool::on_gpu), gpu })
    }

    fn empty<'py>(&self, py: Python<'py>, kind: &str, dtype: &str, shape: Vec<usize>) -> Outcome<Bound<'py, PyAny>> {
        let ElementType::Known(known) = ElementType::named(Some(dtype)) else {
            return Err(invalid(format!("a pool has no arrays of {dtype}; take `uint8`, and view that")));
        };
        let leaf = Leaf::array(LeafKind::named(kind).unwrap_or(LeafKind::Plain), known, shape);
        if !bindings::has_room(&self.pool, leaf.len) {
            settle_loans(py);
        }
        let buffer = waiting(py, &false.into(), || Ok(self.pool.alloc(leaf.len)?))?;
        let (address, len) = (buffer.address(), buffer.len());
        let part = if self.gpu.is_some() {
            Part::Device { address, len }
        } else {
            Part::Host { address: address as usize, len }
        };
        let slot = Bound::new(py, Slot::from(bindings::Slot { part, guard: Arc::new(buffer), lease: None }))?;
        Ok(view(&slot, 0, &leaf, ordinal_of(self.gpu))?)
    }

    #[staticmethod]
    fn settle_loans(py: Python) {
        settle_loans(py);
    }

    fn trim(&self, py: Python) {
        py.detach(|| self.pool.trim());
    }

    fn reserved_bytes(&self) -> usize {
        self.pool.reserved_bytes()
    }

    fn enter(&self) {
        ENTERED.with_borrow_mut(|entered| entered.push((self.gpu, self.pool.clone())));
    }

    fn exit(&self) {
        ENTERED.with_borrow_mut(Vec::pop);
    }
}

/// Without an argument, it only says that the package will report PyTorch's captures.
#[pyfunction]
#[pyo3(signature = (begins = None, /))]
pub fn note_capture(py: Python, begins: Option<bool>) {
    py.detach(|| begins.map_or_else(bindings::watch_captures, bindings::note_capture));
}

/// For `torch.cuda.memory.CUDAPluggableAllocator`. Null makes PyTorch raise its own error for a lack of memory.
#[unsafe(no_mangle)]
extern "C" fn warpring_torch_alloc(bytes: usize, device: c_int, _stream: *mut c_void) -> u64 {
    let is_there = |gpu: Option<Gpu>| gpu.is_some_and(|gpu| gpu.ordinal() as c_int == device);
    let pool =
        ENTERED.with_borrow(|entered| entered.iter().rfind(|(gpu, _)| is_there(*gpu)).map(|(_, pool)| pool.clone()));
    let Some(buffer) = pool.and_then(|pool| pool.alloc(bytes).ok()) else { return 0 };
    let address = buffer.address();
    lock(&TORCH_BUFFERS).insert(address, buffer);
    address
}

#[unsafe(no_mangle)]
extern "C" fn warpring_torch_free(address: u64, _bytes: usize, _device: c_int, _stream: *mut c_void) {
    let buffer = lock(&TORCH_BUFFERS).remove(&address);
    drop(buffer);
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Loan {
    pub loan: warpring::Loan,
    pub uses_gpu: bool,
}

#[pymethods]
impl Loan {
    fn wait(&self, py: Python, timeout: Timeout) -> Outcome {
        let ended = waiting_on(py, self.uses_gpu, &false.into(), || Ok(self.loan.wait(timeout.on_cpu())?));
        keep_alive::drop_returned(py);
        ended
    }

    fn has_ended(&self, py: Python) -> bool {
        py.detach(|| bindings::has_loan_ended(&self.loan))
    }

    /// What `wait` would give, for a caller that has done the waiting itself.
    fn conclude(&self, py: Python, waited: Timeout) -> Outcome {
        let mut ended = py.detach(|| self.loan.wait(Duration::ZERO));
        if let Err(warpring::Error::TimedOut { timeout, .. }) = &mut ended {
            *timeout = waited.on_cpu();
        }
        keep_alive::drop_returned(py);
        Ok(ended?)
    }
}
