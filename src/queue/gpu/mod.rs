//! What a queue does with memory outside its file: the parts of items that lie on a GPU or are shared already, and
//! views that are pinned for uploads.

mod enclosure;
mod fd_store;
mod payload;
mod pins;
mod slabs;

pub use fd_store::FdStore;
pub use payload::GpuPayload;
pub use pins::PinnedView;
pub(super) use pins::Pins;
pub(super) use slabs::Slabs;
