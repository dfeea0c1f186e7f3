//! What stream ends and groups share: their arguments, order across streams and graphs, pacing, quotas, parking and holding.

mod buffers;
#[cfg(feature = "cudarc-019")]
mod cudarc_019;
mod hold;
mod order;
mod pacer;
mod park;
mod progress;
mod quota;
mod tick;

pub use buffers::{AsStream, RawBuffer, RawStream, Source, Target};
pub(crate) use buffers::{header_of, sealed};
#[cfg(feature = "cudarc-019")]
pub use cudarc_019::Element;
pub use hold::{FailureHold, Holding, Notifier, Release};
pub(crate) use hold::{HoldSite, Owner, failure_epoch};
pub(crate) use order::{Capture, Order, Turn};
pub(crate) use pacer::Pacer;
pub(crate) use park::{ParkSite, ParkWatch, ParkWords};
pub(crate) use progress::Marking;
pub use progress::{Progress, await_all_work, chain_streams, copy_part};
pub(crate) use quota::{Footprint, Quota, budget};
