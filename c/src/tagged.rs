//! Tagged messages between the ranks of a group.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpring::bindings::Communicator;
use warpring::bindings::tagged::{Matcher, Message};
use warpring::{DType, RawStream};

use crate::arguments::{bytes, bytes_mut, elements, required, span};
use crate::dtype::{dtype_from, warpring_dtype};
use crate::group::warpring_group;
use crate::status::{Result, guard, invalid, warpring_status};

/// For `from` in warpring_group_recv_tagged.
pub const WARPRING_ANY_RANK: u32 = 0xFFFF_FFFF;

/// Sends `length` bytes to any rank of a group on the CPU, this one included, for a receive with the same `tag`.
/// It waits only once 1 MiB or 16 tagged messages to that rank are unread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_group_send_tagged(
    group: Option<&mut warpring_group>,
    data: *const c_void,
    length: usize,
    to: u32,
    tag: u64,
) -> warpring_status {
    guard(|| {
        let warpring_group { group, timeout, .. } = required(group, "group")?;
        // SAFETY: the caller passes that many bytes.
        let data = unsafe { bytes(data, length, "data") }?;
        Ok(matcher_of(group)?.send_slice(to as usize, tag, data, *timeout)?)
    })
}

/// Receives the oldest message with this `tag` from the rank `from`, or from any if that is WARPRING_ANY_RANK.
/// Its sender goes to `source`, which may be NULL. A message that is not `length` bytes long stays, with
/// WARPRING_MISMATCH.
///
/// Either call may be repeated after a timeout, unless its message had begun to move. That ends the group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_group_recv_tagged(
    group: Option<&mut warpring_group>,
    buffer: *mut c_void,
    length: usize,
    from: u32,
    tag: u64,
    source: Option<&mut MaybeUninit<u32>>,
) -> warpring_status {
    guard(|| {
        let warpring_group { group, timeout, .. } = required(group, "group")?;
        // SAFETY: the caller passes room for that many bytes.
        let buffer = unsafe { bytes_mut(buffer, length, "buffer") }?;
        let from = (from != WARPRING_ANY_RANK).then_some(from as usize);
        let sender = matcher_of(group)?.recv_slice(from, tag, buffer, *timeout)?;
        if let Some(source) = source {
            source.write(sender as u32);
        }
        Ok(())
    })
}

/// One send or receive of warpring_group_send_recv.
#[repr(C)]
pub struct warpring_transfer {
    /// A send only reads it.
    pub data: *mut c_void,
    pub count: usize,
    pub dtype: warpring_dtype,
    /// The other rank, which may be this one.
    pub peer: u32,
    pub is_send: bool,
}

/// Makes `count` sends and receives that move together, so that no order or size can deadlock. They are tagged messages
/// with the tag 0, and only ranks that have some call it.
///
/// On a GPU it returns once they are enqueued, for which their other sides must have been posted. It can be captured once
/// each of its directions has carried a message, and a captured message needs a captured receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_group_send_recv(
    group: Option<&mut warpring_group>,
    transfers: *const warpring_transfer,
    count: usize,
    stream: *mut c_void,
) -> warpring_status {
    guard(|| {
        let warpring_group { group, timeout, .. } = required(group, "group")?;
        span(transfers.cast(), count, "transfers")?;
        let message = |index| {
            // SAFETY: the caller passes that many.
            let &warpring_transfer { data, count, dtype, peer, is_send } = unsafe { &*transfers.add(index) };
            let dtype = dtype_from(dtype)?.unwrap_or(DType::U8);
            Ok(Message { is_send, peer: peer as usize, span: elements(data, count, dtype, "data")?, dtype })
        };
        let messages = (0..count).map(message).collect::<Result<Vec<_>>>()?;
        // SAFETY: the group's comment asks it of the caller.
        Ok(unsafe { group.send_recv(&messages, &RawStream::short_lived(stream), *timeout) }?)
    })
}

fn matcher_of(group: &mut Communicator) -> Result<&Matcher> {
    match group.gpu() {
        None => Ok(group.matcher()?),
        Some(_) => Err(invalid("a tagged message needs a group on the CPU, and this one is on a GPU")),
    }
}
