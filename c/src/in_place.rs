//! Writing and reading a slot from the CPU, with no copy.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpring::Lease;

use crate::arguments::{cleared, handle, required, seconds};
use crate::consumer::{receiving, warpring_consumer};
use crate::header::{header_from, warpring_header};
use crate::producer::warpring_producer;
use crate::status::{guard, warpring_status};

/// A message that is read in place. Leases may be held together, released in any order, and outlive
/// their consumer.
pub struct warpring_lease {
    lease: Lease,
}

/// Waits for a slot of a CPU end, and gives `length` bytes of it to write, aligned to 16. The producer
/// then takes only publish, unreserve, abort and free, and each ends the use of `data`. `header` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_reserve(
    producer: Option<&mut warpring_producer>,
    length: usize,
    header: Option<&warpring_header>,
    timeout: f64,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> warpring_status {
    guard(|| {
        let data = cleared(data, "data")?;
        let slot = required(producer, "producer")?.reserve(header_from(header, length)?, seconds(timeout)?)?;
        *data = slot.as_mut_ptr().cast();
        Ok(())
    })
}

/// Sends the reserved slot as one message. It never waits.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_publish(producer: Option<&mut warpring_producer>) -> warpring_status {
    guard(|| Ok(required(producer, "producer")?.take_reservation()?.publish()?))
}

/// Gives the reserved slot back unsent.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_unreserve(producer: Option<&mut warpring_producer>) -> warpring_status {
    guard(|| required(producer, "producer")?.take_reservation().map(drop))
}

/// Takes a CPU end's next message without copying it. It must fit one slot.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_borrow(
    consumer: Option<&mut warpring_consumer>,
    timeout: f64,
    lease: Option<&mut MaybeUninit<*mut warpring_lease>>,
) -> warpring_status {
    guard(|| {
        let lease = cleared(lease, "lease")?;
        *lease = handle(warpring_lease { lease: receiving(consumer)?.cpu()?.borrow(seconds(timeout)?)? });
        Ok(())
    })
}

/// Gives the message's bytes, which are aligned to 16 and last until the release. `header` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_lease_read(
    lease: Option<&warpring_lease>,
    data: Option<&mut MaybeUninit<*const c_void>>,
    header: Option<&mut MaybeUninit<warpring_header>>,
) -> warpring_status {
    guard(|| {
        let lease = &required(lease, "lease")?.lease;
        required(data, "data")?.write(lease.as_ptr().cast());
        if let Some(header) = header {
            header.write(lease.header().into());
        }
        Ok(())
    })
}

/// Releases the slot and frees the lease, which may be NULL. It frees it even when it fails, which means
/// that what was read cannot be trusted.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_release(lease: Option<Box<warpring_lease>>) -> warpring_status {
    guard(|| lease.map_or(Ok(()), |held| Ok(held.lease.release()?)))
}
