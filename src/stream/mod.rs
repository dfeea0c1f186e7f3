//! What stream ends and groups share: their arguments, order across streams and graphs, pacing and parking.

mod buffers;
#[cfg(feature = "cudarc-019")]
mod cudarc_019;
mod order;
mod pacer;
mod park;
mod progress;

pub use buffers::{AsStream, RawBuffer, RawStream, Source, Target};
pub(crate) use buffers::{header_of, sealed};
#[cfg(feature = "cudarc-019")]
pub use cudarc_019::Element;
pub(crate) use order::{Capture, Order};
pub(crate) use pacer::Pacer;
pub(crate) use park::{ParkSite, ParkWatch, ParkWords};
pub use progress::{Progress, chain_streams, copy_part};
