//! Ends driven by CUDA streams.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpring::bindings::{Consumer, Drive, Producer};
use warpring::{Gpu, RawBuffer, RawStream, StreamOptions, Wait};

use crate::arguments::{Growing, read_growing, required, seconds, span};
use crate::consumer::{receiving, warpring_consumer};
use crate::header::{header_from, warpring_header};
use crate::producer::{sending, warpring_producer};
use crate::status::{Result, guard, invalid, warpring_status};

/// How a stream waits for its peer.
pub type warpring_wait = u32;

/// Park while the peer may share a time-sliced GPU, and spin otherwise.
pub const WARPRING_WAIT_AUTO: warpring_wait = 0;
pub const WARPRING_WAIT_SPIN: warpring_wait = 1;
pub const WARPRING_WAIT_PARK: warpring_wait = 2;

/// Settings for a stream end. A zero field takes its default, as all do for a NULL pointer.
#[derive(Default)]
#[repr(C)]
pub struct warpring_stream_options {
    /// Set it to sizeof(warpring_stream_options).
    pub size: u32,
    pub wait: warpring_wait,
    /// The most thread blocks that one call uses.
    pub blocks: u32,
}

// SAFETY: it holds only integers, with no gaps.
unsafe impl Growing for warpring_stream_options {
    const FIRST_SIZE: usize = 12;
}

/// # Safety
/// As for [`read_growing`].
unsafe fn options_from(given: *const warpring_stream_options) -> Result<StreamOptions> {
    // SAFETY: the caller's promise.
    let given = unsafe { read_growing(given, "options") }?;
    let options = match given.wait {
        WARPRING_WAIT_AUTO => StreamOptions::new(),
        WARPRING_WAIT_SPIN => StreamOptions::new().wait(Wait::Spin),
        WARPRING_WAIT_PARK => StreamOptions::new().wait(Wait::Park),
        other => return Err(invalid(format!("{other} is not a way to wait"))),
    };
    Ok(if given.blocks == 0 { options } else { options.blocks(given.blocks) })
}

/// # Safety
/// As for [`RawBuffer::new`], unless `start` is null.
pub(crate) unsafe fn device_bytes(start: *const c_void, length: usize, what: &str) -> Result<RawBuffer> {
    span(start, length, what)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { RawBuffer::new(start as u64, length) })
}

/// Hands a CPU end to CUDA streams on the GPU with this ordinal. `options` may be NULL. If there is no
/// such GPU, the end stays as it was; a failure in setting it up there ends the ring.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_producer_for_streams(
    producer: Option<&mut warpring_producer>,
    gpu: u32,
    options: *const warpring_stream_options,
) -> warpring_status {
    guard(|| {
        // SAFETY: the caller passes options or null.
        let (end, options) = (sending(producer)?, unsafe { options_from(options) }?);
        let gpu = Gpu::new(gpu as usize)?;
        end.hand_over(|end| Producer::new(end, Drive::Stream(gpu, options)))
    })
}

/// As warpring_producer_for_streams.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_consumer_for_streams(
    consumer: Option<&mut warpring_consumer>,
    gpu: u32,
    options: *const warpring_stream_options,
) -> warpring_status {
    guard(|| {
        // SAFETY: the caller passes options or null.
        let (end, options) = (receiving(consumer)?, unsafe { options_from(options) }?);
        let gpu = Gpu::new(gpu as usize)?;
        end.hand_over(|end| Consumer::new(end, Drive::Stream(gpu, options)))
    })
}

/// Enqueues a send of device memory, which must stay until it has run. `header` may be NULL.
///
/// `stream` is a cudaStream_t or CUstream of the GPU's primary context, or NULL for the default stream.
/// It must live until the end is freed, or has had an uncaptured call on another stream. A graph that
/// captures the call must be launched in order with the end's other work, and never after its close or free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_stream_send(
    producer: Option<&mut warpring_producer>,
    data: *const c_void,
    length: usize,
    header: Option<&warpring_header>,
    stream: *mut c_void,
) -> warpring_status {
    guard(|| {
        let end = sending(producer)?.stream()?;
        // SAFETY: the comment above asks of the caller what these two need.
        let (stream, data) = unsafe { (RawStream::new(stream), device_bytes(data, length, "data")?) };
        Ok(end.send_with(&stream, &header_from(header, length)?, &[&data])?)
    })
}

/// Enqueues a receive into device memory, on the terms of warpring_stream_send. A message that is not
/// `length` bytes long or does not match `expected` ends the ring. `expected` may be NULL.
///
/// Unless it is captured, it returns once the producer has queued the message, or with the reason why none will come.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_stream_recv_into(
    consumer: Option<&mut warpring_consumer>,
    buffer: *mut c_void,
    length: usize,
    expected: Option<&warpring_header>,
    stream: *mut c_void,
) -> warpring_status {
    guard(|| {
        let end = receiving(consumer)?.stream()?;
        // SAFETY: the comment above asks of the caller what these two need.
        let (stream, mut buffer) = unsafe { (RawStream::new(stream), device_bytes(buffer, length, "buffer")?) };
        Ok(end.recv_with(&stream, &header_from(expected, length)?, &mut [&mut buffer])?)
    })
}

/// Waits on the CPU for the message that a stream end would receive next, and describes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_stream_peek(
    consumer: Option<&mut warpring_consumer>,
    stream: *mut c_void,
    timeout: f64,
    header: Option<&mut MaybeUninit<warpring_header>>,
) -> warpring_status {
    guard(|| {
        let (end, header) = (receiving(consumer)?.stream()?, required(header, "header")?);
        // SAFETY: the caller passes a stream on the terms of `warpring_stream_send`.
        let stream = unsafe { RawStream::new(stream) };
        header.write((&end.peek(&stream, seconds(timeout)?)?).into());
        Ok(())
    })
}

/// Waits for everything that a stream end has enqueued, and reports its first failure.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_producer_synchronize(producer: Option<&mut warpring_producer>) -> warpring_status {
    guard(|| Ok(sending(producer)?.stream()?.synchronize()?))
}

/// As warpring_group_hold_on_failure, for the receives of a consumer on streams.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_consumer_hold_on_failure(consumer: Option<&mut warpring_consumer>) -> warpring_status {
    guard(|| Ok(receiving(consumer)?.stream()?.hold_on_failure()?))
}

/// If `posts_ahead` is not zero, a receive returns at once, even if its message has not been sent. The work behind it
/// then runs on a stale buffer if the ring ends first.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_consumer_post_ahead(
    consumer: Option<&mut warpring_consumer>,
    posts_ahead: u32,
) -> warpring_status {
    guard(|| receiving(consumer)?.stream().map(|end| end.set_post_ahead(posts_ahead != 0)))
}

/// As warpring_group_synchronize, for a consumer on streams.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_consumer_synchronize(consumer: Option<&mut warpring_consumer>) -> warpring_status {
    guard(|| Ok(receiving(consumer)?.stream()?.synchronize()?))
}
