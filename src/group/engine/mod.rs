//! What runs a plan. An engine chooses nothing.

mod cpu;
mod kernel;
#[cfg(test)]
mod model;

pub(super) use cpu::CpuEngine;
#[cfg(feature = "internals")]
pub(crate) use kernel::FORCE_HOST_PATH;
pub(super) use kernel::KernelEngine;
