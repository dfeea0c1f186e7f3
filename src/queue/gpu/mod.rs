//! The parts of a queue's items that lie on a GPU. They go ahead of their item, through rings to one getter.

mod inbox;
mod mailbox;
mod outbox;

pub use inbox::GpuInbox;
pub use mailbox::Mailbox;
pub use outbox::GpuOutbox;

use crate::memory::Part;
use crate::message::lay_out;
use crate::{Error, Header, StreamOptions, Wait};

/// An item's parts on one GPU. The item says what they are, and has their tag.
fn message(tag: u64, parts: &[Part]) -> (Header, Vec<Part>) {
    let (parts, len) = lay_out(Part::Gap(0), parts.iter().copied());
    (Header::bytes(len).with_tag(tag), parts)
}

/// Room and messages are always there before a queue's kernels start.
fn never_waiting() -> StreamOptions {
    StreamOptions::new().wait(Wait::Spin)
}

fn is_gone(error: &Error) -> bool {
    matches!(error, Error::Closed { .. } | Error::PeerDied { .. })
}
