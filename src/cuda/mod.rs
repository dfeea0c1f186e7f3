//! The CUDA driver, loaded at run time through cudarc's raw bindings.
//!
//! While a wait is pending on a GPU, `cuMemFree`, `cuMemHostUnregister` and loading a module block
//! until it ends, and hold up launches from other threads too. So kernels are loaded once, and those
//! frees go through [`reclaim`].

mod allocation;
mod copy;
mod driver;
mod event;
mod gpu;
mod kernels;
mod own_stream;
pub(crate) mod reclaim;
mod scratch;
pub(crate) mod tally;
pub(crate) mod topology;

pub(crate) use allocation::Allocation;
pub use allocation::mapped_gpu_bytes;
pub(crate) use copy::{Stretch, copy_stretches};
#[cfg(feature = "cli")]
pub(crate) use driver::driver_version;
pub(crate) use driver::{CaptureState, MemoryStep, StreamHandle, call, outcome};
pub(crate) use event::Event;
pub use gpu::Gpu;
pub(crate) use kernels::{Grid, GroupKernels, Kernel, Kernels, argument};
pub(crate) use own_stream::OwnStream;
pub(crate) use scratch::{Pinned, Scratch};
