//! Hooks for this repository's Python package and C library. They may change in any release.

use std::time::Duration;

pub use crate::dynamic::Group as DynamicGroup;
pub use crate::ends::MappingGuard;
pub use crate::ends::mixed::Mixed;
pub use crate::group::{Collective, Kind, Member, Mesh, Span, tagged};
use crate::header::KIND_SHIFT;
pub use crate::memory::{Part, gpu_of};
pub use crate::os::fork::generation as fork_generation;
pub use crate::queue::{Inbox, Mailbox, Outbox};
pub use crate::rendezvous::Name;
pub use crate::wait::interrupt::{interrupt_after, interruptible};
pub use crate::wait::poll_until;
use crate::{Consumer, DType, Header, Producer, Result};

/// # Safety
/// Host parts must be readable during the call.
pub unsafe fn send_parts(end: &mut Producer, header: &Header, parts: &[Part], timeout: Duration) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { end.send_parts(header, parts, timeout) }
}

/// # Safety
/// Host parts must be writable during the call.
pub unsafe fn recv_parts(end: &mut Consumer, expected: &Header, parts: &[Part], timeout: Duration) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { end.recv_parts(expected, parts, timeout) }
}

/// The start of the next message, which stays in the ring. `to` must fit the message and the ring.
pub fn peek_payload(end: &mut Consumer, to: &mut [u8], timeout: Duration) -> Result<()> {
    end.peek_payload(to, timeout)
}

pub fn producer_keeper(end: &Producer) -> MappingGuard {
    end.core().attachment.memory.mapping.clone()
}

pub fn consumer_keeper(end: &Consumer) -> MappingGuard {
    end.core().attachment.memory.mapping.clone()
}

pub fn with_kind(header: Header, kind: u8) -> Header {
    header.with_kind(kind)
}

pub fn kind_of(header: &Header) -> u8 {
    (header.label().form >> KIND_SHIFT) as u8
}

pub fn dtype_from_code(code: u8) -> Option<DType> {
    DType::from_code(code)
}
