//! Hooks for this repository's Python package and C library. They may change in any release.
#![allow(missing_docs, clippy::len_without_is_empty)]

mod inbox;
mod mailbox;
mod outbox;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

pub use inbox::Inbox;
pub use mailbox::Mailbox;
pub use outbox::Outbox;

pub use crate::ends::mixed::Mixed;
pub use crate::group::{Collective, DeviceLinks, HostLinks, Kind, Span};
use crate::header::KIND_SHIFT;
pub use crate::os::interrupt::{interrupt_after, interruptible};
use crate::os::{fork, interrupt};
use crate::{Consumer, DType, Error, Gpu, Group, Header, Producer, RawStream, Result, RingInfo, StreamGroup};

/// Keeps a ring's slots mapped, and nothing else.
pub type Keeper = Arc<dyn Any + Send + Sync>;

/// A run of a message's bytes.
#[derive(Clone, Copy)]
pub enum Part {
    Host {
        address: usize,
        len: usize,
    },
    Device {
        address: u64,
        len: usize,
    },
    /// Bytes that mean nothing to a receiver.
    Padding(usize),
}

impl Part {
    pub fn len(&self) -> usize {
        let (Self::Host { len, .. } | Self::Device { len, .. } | Self::Padding(len)) = *self;
        len
    }
}

/// The parts as host slices. Padding comes out of `spare`.
fn host_ranges(parts: &[Part], spare: &mut Vec<u8>) -> Result<Vec<*mut [u8]>> {
    spare.resize(parts.iter().filter(|part| matches!(part, Part::Padding(_))).map(Part::len).sum(), 0);
    let mut padding = spare.as_mut_ptr();
    let range = |part: &Part| {
        let start = match *part {
            _ if part.len() == 0 => std::ptr::dangling_mut(),
            Part::Host { address, .. } => address as *mut u8,
            Part::Device { .. } => return Err(Error::invalid("an end on the CPU cannot reach GPU memory")),
            Part::Padding(len) => {
                padding = padding.wrapping_add(len);
                padding.wrapping_sub(len)
            }
        };
        Ok(std::ptr::slice_from_raw_parts_mut(start, part.len()))
    };
    parts.iter().map(range).collect()
}

/// # Safety
/// Host parts must be readable during the call.
pub unsafe fn send_parts(end: &mut Producer, header: &Header, parts: &[Part], timeout: Duration) -> Result<()> {
    let mut spare = Vec::new();
    // SAFETY: the caller's promise.
    let slices: Vec<_> = unsafe { host_ranges(parts, &mut spare)?.into_iter().map(|range| &*range).collect() };
    end.send_with(header, &slices, timeout)
}

/// # Safety
/// Host parts must be writable during the call.
pub unsafe fn recv_parts(end: &mut Consumer, expected: &Header, parts: &[Part], timeout: Duration) -> Result<()> {
    let mut spare = Vec::new();
    // SAFETY: the caller's promise. Tied weights overlap, but the slices are only written, one at a time.
    let mut slices: Vec<_> = unsafe { host_ranges(parts, &mut spare)?.into_iter().map(|range| &mut *range).collect() };
    end.recv_with(expected, &mut slices, timeout).map(drop)
}

/// The start of the next message, which stays in the ring. `to` must fit the message and the ring.
pub fn peek_payload(end: &mut Consumer, to: &mut [u8], timeout: Duration) -> Result<()> {
    end.peek_payload(to, timeout)
}

/// # Safety
/// As for `HostLinks::run`.
pub unsafe fn run_on_cpu(group: &mut Group, collective: &Collective, timeout: Duration) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { group.links.run(collective, timeout) }
}

/// # Safety
/// As for `DeviceLinks::run`.
pub unsafe fn run_on_stream(group: &mut StreamGroup, stream: &RawStream, collective: &Collective) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { group.links.run(stream, collective) }
}

pub fn producer_keeper(end: &Producer) -> Keeper {
    end.owner().attachment.memory.mapping.clone()
}

pub fn consumer_keeper(end: &Consumer) -> Keeper {
    end.owner().attachment.memory.mapping.clone()
}

/// The GPU that holds a ring, as this process numbers it.
pub fn gpu_of(info: &RingInfo) -> Result<Option<Gpu>> {
    let find = |uuid| Gpu::new(crate::cuda::topology::find_ordinal(info.name(), &uuid, &Gpu::visible()?)?);
    info.gpu_uuid().map(find).transpose()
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

/// Changes in the child at every fork.
pub fn fork_generation() -> u64 {
    fork::generation()
}

pub fn nap(duration: Duration) -> Result<()> {
    interrupt::allow(duration).map(std::thread::sleep)
}
