//! The sending end.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::time::Duration;

use warpring::bindings::{self, Driven};
use warpring::{Header, Producer, Reservation};

use crate::arguments::{bytes, cleared, handle, required, seconds, text, write_growing};
use crate::end::EndCell;
use crate::header::{header_from, warpring_header};
use crate::spec::{spec_from, warpring_info, warpring_spec};
use crate::status::{Result, free, guard, invalid, warpring_status};

type Sending = EndCell<bindings::Producer>;

/// The sending end of a ring. The CPU drives it until it is handed to streams or kernels.
pub struct warpring_producer {
    /// Borrows `*end`, which nothing else touches meanwhile.
    reservation: Option<Reservation<'static>>,
    /// Owned. A `Box` would claim to be the only way to it.
    end: NonNull<Sending>,
}

impl warpring_producer {
    #[inline]
    pub(crate) fn end(&mut self) -> Result<&mut Sending> {
        if self.reservation.is_some() {
            return Err(invalid("this producer has a slot reserved; publish or unreserve it first"));
        }
        // SAFETY: we own it, and no reservation borrows it.
        Ok(unsafe { self.end.as_mut() })
    }

    pub(crate) fn reserve(&mut self, header: Header, timeout: Duration) -> Result<&mut [u8]> {
        let mut producer = NonNull::from(self.end()?.cpu()?);
        // SAFETY: `end` refuses every other use while the reservation lives, and `drop` ends it first.
        let reservation = unsafe { producer.as_mut() }.reserve(header, timeout)?;
        Ok(self.reservation.insert(reservation))
    }

    pub(crate) fn take_reservation(&mut self) -> Result<Reservation<'_>> {
        self.reservation.take().ok_or_else(|| invalid("this producer has no slot reserved"))
    }
}

impl From<Producer> for warpring_producer {
    fn from(producer: Producer) -> Self {
        Self { reservation: None, end: Box::leak(Box::new(EndCell(Some(Driven::Cpu(producer))))).into() }
    }
}

impl Drop for warpring_producer {
    fn drop(&mut self) {
        self.reservation = None;
        // SAFETY: it is the box from `from`, and nothing borrows it any more.
        drop(unsafe { Box::from_raw(self.end.as_ptr()) });
    }
}

#[inline]
pub(crate) fn sending(producer: Option<&mut warpring_producer>) -> Result<&mut Sending> {
    required(producer, "producer")?.end()
}

/// Creates a ring under `name` and takes its sending end, without waiting for a consumer. `spec` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_producer_create(
    name: *const c_char,
    spec: *const warpring_spec,
    producer: Option<&mut MaybeUninit<*mut warpring_producer>>,
) -> warpring_status {
    guard(|| {
        let producer = cleared(producer, "producer")?;
        // SAFETY: the caller passes a C string and a spec, or nulls.
        let (name, spec) = unsafe { (text(name, "name")?, spec_from(spec)?) };
        *producer = handle(Producer::create(name, spec)?);
        Ok(())
    })
}

/// Takes the sending end of the ring that a consumer creates under `name`, waiting for it to appear.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_producer_open(
    name: *const c_char,
    timeout: f64,
    producer: Option<&mut MaybeUninit<*mut warpring_producer>>,
) -> warpring_status {
    guard(|| {
        let producer = cleared(producer, "producer")?;
        // SAFETY: the caller passes a C string or null.
        *producer = handle(Producer::open(unsafe { text(name, "name") }?, seconds(timeout)?)?);
        Ok(())
    })
}

/// Describes the ring.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_producer_info(
    producer: Option<&mut warpring_producer>,
    info: *mut warpring_info,
) -> warpring_status {
    guard(|| {
        let end = sending(producer)?.get()?;
        let found = warpring_info::new(end.info(), end.consumers());
        // SAFETY: the caller passes a struct that is as long as it says, or null.
        unsafe { write_growing(info, &found, "info") }
    })
}

/// Waits until at least `count` consumers will see the next message.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_wait_for_consumers(
    producer: Option<&mut warpring_producer>,
    count: usize,
    timeout: f64,
) -> warpring_status {
    guard(|| Ok(sending(producer)?.get()?.wait_for_consumers(count, seconds(timeout)?)?))
}

/// Sends host memory of any length as one message, from a CPU end. `header` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_send(
    producer: Option<&mut warpring_producer>,
    data: *const c_void,
    length: usize,
    header: Option<&warpring_header>,
    timeout: f64,
) -> warpring_status {
    guard(|| {
        let (end, timeout) = (sending(producer)?.cpu()?, seconds(timeout)?);
        // SAFETY: the caller passes that many bytes, or null.
        let data = unsafe { bytes(data, length, "data") }?;
        Ok(match header {
            // Only `send` has the short path for a few bytes.
            None => end.send(data, timeout),
            Some(_) => end.send_with(&header_from(header, length)?, &[data], timeout),
        }?)
    })
}

/// Waits until everything sent from a CPU or stream end has been received and released.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_flush(producer: Option<&mut warpring_producer>, timeout: f64) -> warpring_status {
    guard(|| Ok(sending(producer)?.get()?.flush(seconds(timeout)?)?))
}

/// Ends the ring, so that the consumer gets WARPRING_CLOSED after the last message. It waits for a
/// consumer that has not come yet, and fails if one has left with messages unread. A stream end
/// synchronises first; a kernel end's kernels must have finished.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_producer_close(producer: Option<&mut warpring_producer>, timeout: f64) -> warpring_status {
    guard(|| {
        let timeout = seconds(timeout)?;
        Ok(sending(producer)?.take()?.close(timeout)?)
    })
}

/// Ends the ring of a CPU or stream end as a failure, so that the consumer gets WARPRING_PEER_DIED
/// after the last whole message. A reserved slot is not sent.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_producer_abort(producer: Option<&mut warpring_producer>) -> warpring_status {
    guard(|| {
        let producer = required(producer, "producer")?;
        producer.reservation = None;
        let held = producer.end()?;
        if let end @ Driven::Kernel(_) = held.get()? {
            return Err(end.refusal().into());
        }
        held.take()?.abort();
        Ok(())
    })
}

/// Frees the handle, which may be NULL. A ring that is still open is closed without waiting for the consumer.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_producer_free(producer: Option<Box<warpring_producer>>) {
    free(producer);
}
