//! Joining and leaving a group, and its messages between two ranks.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use warpring::bindings::{Communicator, GroupOptions, Member};
use warpring::{DType, Gpu, RawBuffer, RawStream};

use crate::arguments::{cleared, elements, handle, required, seconds, text};
use crate::pool::warpring_pool;
use crate::status::{free, guard, warpring_status};

/// One rank of a group of up to 8, on the CPU or on a GPU. All make the same collectives in the same order.
///
/// Counts are in elements. A group on the CPU ignores `stream`. On a GPU each call is enqueued on it, on the
/// terms of warpring_stream_send, but the stream may be destroyed once the call has returned.
/// An output may be its input, or this rank's own part of it.
pub struct warpring_group {
    pub(crate) group: Communicator,
    pub(crate) timeout: Duration,
    pub(crate) factor: Option<RawBuffer>,
}

impl warpring_group {
    pub(crate) fn made(group: Communicator, timeout: Duration) -> *mut Self {
        handle(Self { group, timeout, factor: None })
    }
}

/// Waits until all `size` ranks have joined under `name`. `timeout` also bounds each of the group's waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_group_join(
    name: *const c_char,
    rank: u32,
    size: u32,
    timeout: f64,
    group: Option<&mut MaybeUninit<*mut warpring_group>>,
) -> warpring_status {
    guard(|| {
        let (group, rank, size, timeout) = (cleared(group, "group")?, rank as usize, size as usize, seconds(timeout)?);
        // SAFETY: the caller passes a C string or null.
        let name = unsafe { text(name, "name") }?;
        let joined = Communicator::join(Member::new(name, rank, size)?, GroupOptions::on(None)?, timeout)?;
        *group = warpring_group::made(joined, timeout);
        Ok(())
    })
}

/// Makes a group of the same ranks for CUDA streams, this one on the GPU with this ordinal. It is a collective.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_for_streams(
    group: Option<&mut warpring_group>,
    gpu: u32,
    on_gpu: Option<&mut MaybeUninit<*mut warpring_group>>,
) -> warpring_status {
    guard(|| {
        let (on_gpu, host) = (cleared(on_gpu, "on_gpu")?, required(group, "group")?);
        let group = host.group.for_streams(Gpu::new(gpu as usize)?, host.timeout)?;
        *on_gpu = warpring_group::made(group, host.timeout);
        Ok(())
    })
}

/// How long one wait for another rank may last, from now on.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_set_timeout(group: Option<&mut warpring_group>, timeout: f64) -> warpring_status {
    guard(|| {
        let group = required(group, "group")?;
        group.timeout = seconds(timeout)?;
        Ok(())
    })
}

/// Sends `length` bytes to one rank, apart from the collectives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_group_send(
    group: Option<&mut warpring_group>,
    data: *const c_void,
    length: usize,
    to: u32,
    stream: *mut c_void,
) -> warpring_status {
    guard(|| {
        let (warpring_group { group, timeout, .. }, bytes) =
            (required(group, "group")?, elements(data, length, DType::U8, "data")?);
        // SAFETY: the caller keeps the terms of `warpring_stream_send`.
        let stream = unsafe { RawStream::short_lived(stream) };
        // SAFETY: the caller passes that many bytes.
        Ok(unsafe { group.channels().send(to as usize, bytes, &stream, *timeout) }?)
    })
}

/// Receives that rank's next send, which must be `length` bytes long.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_group_recv(
    group: Option<&mut warpring_group>,
    buffer: *mut c_void,
    length: usize,
    from: u32,
    stream: *mut c_void,
) -> warpring_status {
    guard(|| {
        let (warpring_group { group, timeout, .. }, bytes) =
            (required(group, "group")?, elements(buffer, length, DType::U8, "buffer")?);
        // SAFETY: the caller keeps the terms of `warpring_stream_send`.
        let stream = unsafe { RawStream::short_lived(stream) };
        // SAFETY: the caller passes that many bytes.
        Ok(unsafe { group.channels().recv(from as usize, bytes, &stream, *timeout) }?)
    })
}

/// Waits for everything that a group on a GPU has enqueued, and reports its first failure.
///
/// A collective or a receive that fails holds its stream, so that no later work can use its output. The stream goes on
/// once a call on the group has returned the error, or the group is freed. If neither happens within the call's
/// timeout, or 10 s if that is longer, the process ends and prints the cause. So wait here, and not in
/// cudaStreamSynchronize.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_synchronize(group: Option<&mut warpring_group>) -> warpring_status {
    guard(|| Ok(required(group, "group")?.group.synchronize()?))
}

/// Makes a collective or a receive that fails hold its stream, even under WARPRING_ON_FAILURE=fill.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_hold_on_failure(group: Option<&mut warpring_group>) -> warpring_status {
    guard(|| Ok(required(group, "group")?.group.hold_on_failure()?))
}

/// Lets a large all-reduce in place work in the ranks' own buffers, when all of them lie in the memory that their pools
/// have now. Every rank calls it, with a pool on its own GPU. Call it again after a pool has grown.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_register(
    group: Option<&mut warpring_group>,
    pool: Option<&mut warpring_pool>,
) -> warpring_status {
    guard(|| {
        let group = required(group, "group")?;
        Ok(group.group.register(&required(pool, "pool")?.0, group.timeout)?)
    })
}

/// Leaves the group, and fails the work that it still has queued. The handle may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_group_free(group: Option<Box<warpring_group>>) {
    free(group);
}
