//! Pools, and sharing what lies in them.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpring::{Gpu, Loan, MemoryPool, PoolBuffer, RawStream};

use crate::arguments::{bytes, cleared, handle, required, seconds};
use crate::header::{header_from, warpring_header};
use crate::producer::{sending, warpring_producer};
use crate::status::{free, guard, warpring_status};
use crate::stream::device_bytes;

/// Memory from which a producer can share a value with no copy on its side. A receiver maps whole regions of it, so
/// it can read and write more than it was sent.
pub struct warpring_pool(pub(crate) MemoryPool);

/// Bytes in a pool. It may outlive the pool.
pub struct warpring_pool_buffer(#[expect(dead_code, reason = "it is only kept")] PoolBuffer);

/// The time for which receivers may read a shared value.
pub struct warpring_loan(Loan);

/// Makes an empty pool in host memory.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_pool_on_host(pool: Option<&mut MaybeUninit<*mut warpring_pool>>) -> warpring_status {
    guard(|| cleared(pool, "pool").map(|pool| *pool = handle(warpring_pool(MemoryPool::on_host()))))
}

/// Makes an empty pool on the GPU with this ordinal.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_pool_on_gpu(
    gpu: u32,
    pool: Option<&mut MaybeUninit<*mut warpring_pool>>,
) -> warpring_status {
    guard(|| {
        let pool = cleared(pool, "pool")?;
        *pool = handle(warpring_pool(MemoryPool::on_gpu(&Gpu::new(gpu as usize)?)));
        Ok(())
    })
}

/// Takes `length` bytes with unspecified contents, aligned to 512. `data` gets their address, in the pool's kind of
/// memory. After a failure the pool is still usable.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_pool_alloc(
    pool: Option<&mut warpring_pool>,
    length: usize,
    buffer: Option<&mut MaybeUninit<*mut warpring_pool_buffer>>,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> warpring_status {
    guard(|| {
        let (buffer, data) = (cleared(buffer, "buffer")?, cleared(data, "data")?);
        let made = required(pool, "pool")?.0.alloc(length)?;
        (*data, *buffer) = (made.address() as *mut c_void, handle(warpring_pool_buffer(made)));
        Ok(())
    })
}

/// Frees the handle, which may be NULL. The bytes are reused once no loan has them. On a GPU that waits for queued work.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_pool_buffer_free(buffer: Option<Box<warpring_pool_buffer>>) {
    free(buffer);
}

/// Gives back all of the pool's memory that holds no buffer.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_pool_trim(pool: Option<&mut warpring_pool>) -> warpring_status {
    guard(|| required(pool, "pool").map(|pool| pool.0.trim()))
}

/// Frees the handle, which may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_pool_free(pool: Option<Box<warpring_pool>>) {
    free(pool);
}

/// As warpring_send, but bytes that lie in a pool's buffer stay there. Do not write them until the loan has ended. Other
/// bytes are copied into a pool. The consumer gets all of the message or none, and can borrow it whatever its length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_share(
    producer: Option<&mut warpring_producer>,
    data: *const c_void,
    length: usize,
    header: Option<&warpring_header>,
    timeout: f64,
    loan: Option<&mut MaybeUninit<*mut warpring_loan>>,
) -> warpring_status {
    guard(|| {
        let (loan, end) = (cleared(loan, "loan")?, sending(producer)?.cpu()?);
        // SAFETY: the caller passes that many bytes, or null.
        let data = unsafe { bytes(data, length, "data") }?;
        *loan = handle(warpring_loan(end.share(&header_from(header, length)?, &[data], seconds(timeout)?)?));
        Ok(())
    })
}

/// The same for device memory, on the terms of warpring_stream_send. It cannot be captured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_stream_share(
    producer: Option<&mut warpring_producer>,
    data: *const c_void,
    length: usize,
    header: Option<&warpring_header>,
    stream: *mut c_void,
    loan: Option<&mut MaybeUninit<*mut warpring_loan>>,
) -> warpring_status {
    guard(|| {
        let (loan, end) = (cleared(loan, "loan")?, sending(producer)?.stream()?);
        // SAFETY: warpring_stream_send asks of the caller what these two need.
        let (stream, data) = unsafe { (RawStream::new(stream), device_bytes(data, length, "data")?) };
        *loan = handle(warpring_loan(end.share(&stream, &header_from(header, length)?, &[&data])?));
        Ok(())
    })
}

/// Waits until every receiver is done, after which the bytes may be written again. So they may after
/// WARPRING_PEER_DIED or WARPRING_CLOSED, which say that a receiver went away without them.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_loan_wait(loan: Option<&mut warpring_loan>, timeout: f64) -> warpring_status {
    guard(|| Ok(required(loan, "loan")?.0.wait(seconds(timeout)?)?))
}

/// Frees the handle, which may be NULL. That does not end the loan.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_loan_free(loan: Option<Box<warpring_loan>>) {
    free(loan);
}
