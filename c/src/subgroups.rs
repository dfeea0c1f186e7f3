//! Groups of some of another group's ranks: its survivors, or the parts of a split.

use std::mem::MaybeUninit;

use crate::arguments::{cleared, required, span};
use crate::group::warpring_group;
use crate::status::{guard, invalid, warpring_status};

/// Ends the group, and makes a new one of the ranks that are left, numbered in their old order. Every survivor calls it,
/// and all get the same members. Free the old group afterwards.
///
/// It waits for each rank that is alive and has not freed the group, unless some survivor names it among the
/// `stalled_count` ranks in `stalled`. After WARPRING_TIMED_OUT it may be called again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_group_shrink(
    group: Option<&mut warpring_group>,
    stalled: *const u32,
    stalled_count: u32,
    shrunk: Option<&mut MaybeUninit<*mut warpring_group>>,
) -> warpring_status {
    guard(|| {
        let (shrunk, old, count) = (cleared(shrunk, "shrunk")?, required(group, "group")?, stalled_count as usize);
        let start = span(stalled.cast(), count * size_of::<u32>(), "stalled")?.cast::<u32>();
        // SAFETY: the caller passes that many ranks.
        let stalled = Vec::from_iter((0..count).map(|at| unsafe { start.add(at).read_unaligned() } as usize));
        *shrunk = warpring_group::made(old.group.shrink(&stalled, old.timeout)?, old.timeout);
        Ok(())
    })
}

/// For `color` in warpring_group_split.
pub const WARPRING_NO_COLOR: u32 = 0xFFFF_FFFF;

/// Makes a group of the ranks that give the same `color`, numbered in the order of their keys, and then of their ranks
/// here. A rank that gives WARPRING_NO_COLOR gets NULL. Every rank calls it, and this group goes on.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_split(
    group: Option<&mut warpring_group>,
    color: u32,
    key: i64,
    part: Option<&mut MaybeUninit<*mut warpring_group>>,
) -> warpring_status {
    guard(|| {
        let (part, whole) = (cleared(part, "part")?, required(group, "group")?);
        if let Some(group) = whole.group.split((color != WARPRING_NO_COLOR).then_some(color), key, whole.timeout)? {
            *part = warpring_group::made(group, whole.timeout);
        }
        Ok(())
    })
}

/// What a group from warpring_group_shrink or warpring_group_split is made of.
#[repr(C)]
pub struct warpring_survivors {
    /// This rank, and the number of ranks.
    pub rank: u32,
    pub size: u32,
    /// Each rank's number in the old group. The `size` of them last until this group is freed.
    pub old_ranks: *const usize,
    /// The last collective of the old group which all of these ranks completed, counted from 1, or else 0.
    pub last_completed: u64,
}

/// Describes a group from warpring_group_shrink or warpring_group_split.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_survivors(
    group: Option<&mut warpring_group>,
    survivors: Option<&mut MaybeUninit<warpring_survivors>>,
) -> warpring_status {
    guard(|| {
        let (group, survivors) = (&required(group, "group")?.group, required(survivors, "survivors")?);
        let member = group.member();
        if member.old_ranks.is_empty() {
            return Err(invalid("this group was joined, not shrunk or split from another"));
        }
        survivors.write(warpring_survivors {
            rank: member.rank as u32,
            size: member.size as u32,
            old_ranks: member.old_ranks.as_ptr(),
            last_completed: member.last_completed,
        });
        Ok(())
    })
}
