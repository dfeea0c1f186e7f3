//! Tagged messages between the ranks of a group.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpring::bindings::Communicator;
use warpring::bindings::tagged::Matcher;

use crate::arguments::{bytes, bytes_mut, required};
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

fn matcher_of(group: &mut Communicator) -> Result<&Matcher> {
    match group.gpu() {
        None => Ok(group.matcher()?),
        Some(_) => Err(invalid("a tagged message needs a group on the CPU, and this one is on a GPU")),
    }
}
