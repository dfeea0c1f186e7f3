//! Checking and aborting a group from any thread.

use std::mem::MaybeUninit;

use warpring::GroupHandle;

use crate::arguments::{cleared, handle, required};
use crate::group::warpring_group;
use crate::status::{free, guard, warpring_status};

/// Lets any number of threads check or abort a group, even while another is inside one of its calls. It may outlive
/// the group.
pub struct warpring_group_handle(GroupHandle);

/// Makes a handle of the group.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_get_handle(
    group: Option<&mut warpring_group>,
    made: Option<&mut MaybeUninit<*mut warpring_group_handle>>,
) -> warpring_status {
    guard(|| {
        let made = cleared(made, "made")?;
        *made = handle(warpring_group_handle(required(group, "group")?.group.handle()));
        Ok(())
    })
}

/// Reports the group's first failure so far, without waiting for the GPU. An error lets its held streams go.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_check(handle: Option<&warpring_group_handle>) -> warpring_status {
    guard(|| Ok(required(handle, "handle")?.0.check()?))
}

/// Ends the group as a failure of this rank. Every call of it that waits, on the CPU or on the GPU, then fails. The
/// group must still be freed, and can be shrunk first.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_abort(handle: Option<&warpring_group_handle>) -> warpring_status {
    guard(|| required(handle, "handle").map(|handle| handle.0.abort()))
}

/// The handle may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_handle_free(handle: Option<Box<warpring_group_handle>>) {
    free(handle);
}
