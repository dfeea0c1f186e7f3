//! Ends driven by CUDA streams: each call enqueues the library's kernels and returns.

mod announcement;
mod batch;
mod choice;
mod consumer;
mod end;
mod launch;
mod open_slots;
mod options;
mod parts;
mod plan;
mod producer;
mod readiness;
mod reports;
mod sharing;
mod spans;
mod staging;

pub(crate) use batch::{BatchEnd, capture_batch};
pub use consumer::{StreamConsumer, StreamLease};
pub use options::{StreamOptions, Wait};
pub use producer::{StreamProducer, StreamReservation};

/// The methods that both stream ends have.
macro_rules! stream_end {
    ($name:ident, $kernel:ident) => {
        impl $name {
            /// The ring's name, geometry and memory.
            pub fn info(&self) -> &$crate::RingInfo {
                &self.end.device.core().memory().info
            }

            /// How the next call will wait, and why. It can change until the peer has been used.
            pub fn wait_mode(&self) -> ($crate::Wait, &'static str) {
                self.end.wait_mode()
            }

            /// How long one wait on the GPU may last, for calls from now on.
            pub fn set_timeout(&mut self, timeout: std::time::Duration) {
                self.end.device.set_timeout(timeout);
            }

            /// Waits for everything this end has enqueued, and reports its first failure. For graph
            /// replays, wait for their stream first.
            pub fn synchronize(&mut self) -> $crate::Result<()> {
                self.end.after_ending(self.end.synchronize())
            }

            pub(crate) fn is_done(&self) -> $crate::Result<bool> {
                self.end.order.is_done()
            }

            pub(crate) fn device(&self) -> &$crate::ends::device::DeviceEnd {
                &self.end.device
            }

            pub(crate) fn prepare_for_kernels(&mut self, gpu: $crate::Gpu) -> $crate::Result<()> {
                self.end.prepare_for_kernels(gpu)
            }

            /// After `prepare_for_kernels`.
            pub(crate) fn into_kernel_end(self) -> $crate::$kernel {
                $crate::$kernel::new(self.end.into_device())
            }

            /// Refuses buffers that this end could not keep alive or reach.
            pub(crate) fn check_buffers(
                &self,
                stream: &impl $crate::AsStream,
                contexts: impl Iterator<Item = Option<*mut std::ffi::c_void>>,
            ) -> $crate::Result<()> {
                self.end.order.check_buffers(stream, contexts).map(drop)
            }

            /// The first failure so far. It does not wait for the GPU.
            pub fn check(&self) -> $crate::Result<()> {
                self.end.after_ending(self.end.device.check())
            }

            /// The message, counted from 0, at which this end failed. All before it went through.
            pub fn first_failed_message(&self) -> Option<u64> {
                self.end.device.first_failed_message()
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{} of {}", stringify!($name), self.info())
            }
        }
    };
}
use stream_end;
