//! Meeting by name and noticing a peer's end. A name is a Unix socket; the handshake passes the
//! ring's descriptors over it, and the connection then stays open so that its hang-up tells of death.

mod attachment;
mod door;
mod guest;
mod host;
mod monitor;
mod name;
mod wire;

pub(crate) use attachment::{Attachment, Shared};
pub(crate) use door::{Door, Request};
pub(crate) use guest::{Caller, HangUp, open};
pub(crate) use host::create;
pub(crate) use monitor::{Watch, Watched, Watcher};
pub(crate) use name::{Claim, Name};
#[cfg(feature = "bindings")]
pub(crate) use wire::Heard;
pub(crate) use wire::{Note, Refusal, Role};
