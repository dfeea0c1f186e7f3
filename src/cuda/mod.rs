//! The CUDA driver, loaded at run time.
//!
//! While a wait is pending on a GPU, `cuMemFree`, `cuMemHostUnregister` and loading a module block
//! until it ends, and hold up launches from other threads too. So kernels are loaded once, and those
//! frees go through [`reclaim`].

mod allocation;
mod boxes;
mod copy;
mod driver;
mod event;
mod gpu;
pub(crate) mod image;
mod kernels;
mod library;
mod own_stream;
pub(crate) mod reclaim;
mod scratch;
pub(crate) mod tally;
pub(crate) mod topology;
mod unmapping;

pub use allocation::mapped_gpu_bytes;
pub(crate) use allocation::{Allocation, is_refusal};
pub(crate) use boxes::{Axis, BoxCopy, Element, copy_boxes};
pub(crate) use copy::{Stretch, copy_stretches};
pub(crate) use driver::{CaptureState, MemoryStep, StreamHandle, call, driver_version, outcome};
pub(crate) use event::{Event, RecordNode};
pub use gpu::Gpu;
pub(crate) use kernels::{Grid, GroupKernels, Kernel, Kernels, argument};
#[cfg(feature = "cli")]
pub(crate) use library::folder_of_stub;
pub(crate) use library::{Symbol, status_of};
pub(crate) use own_stream::OwnStream;
pub(crate) use scratch::{Pinned, Scratch};
