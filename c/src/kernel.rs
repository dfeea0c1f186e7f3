//! Ends driven by the caller's own kernels.

use std::ffi::c_void;

use warpring::bindings::{Consumer, Drive, Producer};
use warpring::{Gpu, RingConfig};

use crate::arguments::span;
use crate::consumer::{receiving, warpring_consumer};
use crate::producer::{sending, warpring_producer};
use crate::status::{Result, guard, invalid, warpring_status};

/// The size of warpring::RingConfig, for code that does not include warpring.cuh.
pub const WARPRING_CONFIG_BYTES: usize = 80;

const _: () = assert!(size_of::<RingConfig>() == WARPRING_CONFIG_BYTES);

/// # Safety
/// `to` is null, or `size` bytes there are ours to write.
unsafe fn write_config(to: *mut c_void, size: usize, config: RingConfig) -> Result {
    if size != WARPRING_CONFIG_BYTES {
        return Err(invalid(format!("`size` is {size}, but a config has {WARPRING_CONFIG_BYTES} bytes")));
    }
    // SAFETY: it is not null, and has room for exactly one.
    unsafe { span(to, size, "config")?.cast::<RingConfig>().write_unaligned(config) };
    Ok(())
}

/// Hands a CPU end to your own kernels on the GPU with this ordinal. It fails as
/// warpring_producer_for_streams does.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_producer_for_kernels(producer: Option<&mut warpring_producer>, gpu: u32) -> warpring_status {
    guard(|| {
        let (end, gpu) = (sending(producer)?, Gpu::new(gpu as usize)?);
        end.hand_over(|end| Producer::new(end, Drive::Kernel(gpu)))
    })
}

/// As warpring_producer_for_kernels.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_consumer_for_kernels(consumer: Option<&mut warpring_consumer>, gpu: u32) -> warpring_status {
    guard(|| {
        let (end, gpu) = (receiving(consumer)?, Gpu::new(gpu as usize)?);
        end.hand_over(|end| Consumer::new(end, Drive::Kernel(gpu)))
    })
}

/// Fills in a warpring::RingConfig of `size` bytes for a kernel to take by value. It is valid until
/// the end is closed or freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_producer_config(
    producer: Option<&mut warpring_producer>,
    config: *mut c_void,
    size: usize,
) -> warpring_status {
    // SAFETY: the caller passes that many bytes, or null.
    guard(|| unsafe { write_config(config, size, sending(producer)?.kernel()?.config()) })
}

/// As warpring_producer_config.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_consumer_config(
    consumer: Option<&mut warpring_consumer>,
    config: *mut c_void,
    size: usize,
) -> warpring_status {
    // SAFETY: the caller passes that many bytes, or null.
    guard(|| unsafe { write_config(config, size, receiving(consumer)?.kernel()?.config()) })
}
