//! What a queue does with GPUs: the parts of items that lie on one, and views that are pinned for uploads.

mod mailbox;
mod parcel;
mod pins;
mod slabs;

pub use mailbox::Mailbox;
pub use parcel::Parcel;
pub(super) use pins::Pins;
pub use pins::{PinnedView, fence_dropped_views};
pub(super) use slabs::Slabs;
