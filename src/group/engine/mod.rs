//! What runs a plan. An engine chooses nothing.

mod cpu;
mod kernel;
#[cfg(test)]
mod model;

pub(super) use cpu::CpuEngine;
pub(super) use kernel::KernelEngine;
#[cfg(feature = "cli")]
pub(crate) use kernel::Timing;
