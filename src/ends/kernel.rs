use std::fmt;
use std::time::Duration;

use super::device::DeviceEnd;
use crate::{Result, RingConfig, RingInfo};

/// The sending end of a ring, driven by your own kernels through `warpring.cuh`.
///
/// Dropping it makes their waits fail, and its memory stays until they have finished. The consumer
/// hears of a drop only once the GPU is known to be done with it, which can be as late as the drop of
/// this process's last kernel end; [`close`](Self::close) tells it at once. A drop may wait for the
/// kernels, so one that sends for ever must have a way to stop: it need never meet a wait.
pub struct KernelProducer(DeviceEnd);

/// The receiving end of a ring, driven by your own kernels through `warpring.cuh`.
///
/// Dropping it makes their waits fail, and its memory stays until they have finished. A broadcast
/// stops waiting for it at once, so what they read after that is unspecified.
pub struct KernelConsumer(DeviceEnd);

macro_rules! kernel_end {
    ($name:ident) => {
        impl $name {
            pub(crate) fn new(end: DeviceEnd) -> Self {
                Self(end)
            }

            pub(crate) fn device(&self) -> &DeviceEnd {
                &self.0
            }

            /// The argument for a kernel.
            pub fn config(&self) -> RingConfig {
                self.0.current_config()
            }

            /// The config, and what keeps its addresses valid.
            #[cfg(feature = "bindings")]
            #[doc(hidden)]
            pub fn kept_config(&self) -> Result<(RingConfig, crate::memory::MappingGuard)> {
                self.check().map(|()| (self.config(), self.0.kept()))
            }

            /// The device address of a position's slot, for kernels that take a plain pointer. Touch it only
            /// between that position's wait and its publish or release.
            pub fn slot_address(&self, position: u64) -> u64 {
                self.0.slot_address(position)
            }

            /// The ring's name, geometry and memory.
            pub fn info(&self) -> &RingInfo {
                &self.0.core().memory().info
            }

            /// How long one wait may last, in configs taken from now on. It starts at 60 s.
            pub fn set_timeout(&mut self, timeout: Duration) {
                self.0.set_timeout(timeout);
            }

            /// The first failure of a kernel so far. It does not wait for the GPU.
            pub fn check(&self) -> Result<()> {
                self.0.check()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{} of {}", stringify!($name), self.info())
            }
        }
    };
}

kernel_end!(KernelProducer);
kernel_end!(KernelConsumer);

impl KernelProducer {
    /// How many consumers will see the next message.
    pub fn consumers(&self) -> usize {
        self.0.core().consumers()
    }

    /// Waits until at least `count` consumers will see the next message.
    pub fn wait_for_consumers(&mut self, count: usize, timeout: Duration) -> Result<()> {
        self.0.core().wait_for_consumers(count, timeout)
    }

    /// As [`Producer::close`](crate::Producer::close). Call it once the kernels that use this end
    /// have finished.
    pub fn close(self, timeout: Duration) -> Result<()> {
        self.check()?;
        self.0.core().close(self.0.read_state()?.cursor, timeout)
    }
}
