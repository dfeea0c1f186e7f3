//! The protocol, written once over [`Memory`]. A mapped ring implements that trait and so does the
//! loom model, so loom checks the code that ships. `cuda/warpring/slot.cuh` has the same steps under
//! the same names, and `docs/protocol.md` gives the argument for each edge.

mod memory;
#[cfg(test)]
mod model;
mod packet;
mod reader;
mod run;
mod wait;
mod writer;

pub(crate) use memory::{Edge, Memory, Word};
pub(crate) use reader::{Arrival, Reader, is_spoiled, poll_slot, release_slot};
pub(crate) use run::Run;
pub(crate) use wait::{
    Stop, force_wake, leave, notify, peer_status, peers, report_hang_up, wait_at_pace, wait_until, wake_sleepers,
};
pub(crate) use writer::{Writer, is_released, set_seats};
