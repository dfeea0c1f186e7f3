//! What a queue does with memory outside its file: the parts of items that lie on a GPU or are shared already, and
//! views that are pinned for uploads.

mod enclosure;
mod mailbox;
mod parcel;
mod pins;
mod slabs;

pub use mailbox::Mailbox;
pub use parcel::Parcel;
pub use pins::PinnedView;
pub(super) use pins::Pins;
pub(super) use slabs::Slabs;
