//! Ends driven by CUDA streams: each call enqueues the library's kernels and returns.

mod buffers;
mod consumer;
#[cfg(feature = "cudarc-019")]
mod cudarc_019;
mod lane;
mod options;
mod park;
mod plan;
mod producer;

pub use buffers::{AsStream, RawBuffer, RawStream, Source, Target};
pub use consumer::{StreamConsumer, StreamLease};
#[cfg(feature = "cudarc-019")]
pub use cudarc_019::Element;
pub use options::{StreamOptions, Wait};
pub use producer::{StreamProducer, StreamReservation};
