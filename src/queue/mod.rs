//! What lies behind Python's `Queue`.

mod inbox;
mod mailbox;
mod outbox;

pub use inbox::Inbox;
pub use mailbox::Mailbox;
pub use outbox::Outbox;
