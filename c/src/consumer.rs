//! The receiving end.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use warpring::Consumer;
use warpring::bindings::{self, Driven};

use crate::arguments::{bytes_mut, cleared, handle, required, seconds, text, write_growing};
use crate::end::EndCell;
use crate::header::{header_from, warpring_header};
use crate::spec::{spec_from, warpring_info, warpring_spec};
use crate::status::{Result, free, guard, warpring_status};

type Receiving = EndCell<bindings::Consumer>;

/// The receiving end of a ring. The CPU drives it until it is handed to streams or kernels.
pub struct warpring_consumer {
    end: Receiving,
}

impl From<Consumer> for warpring_consumer {
    fn from(consumer: Consumer) -> Self {
        Self { end: EndCell(Some(Driven::Cpu(consumer))) }
    }
}

#[inline]
pub(crate) fn receiving(consumer: Option<&mut warpring_consumer>) -> Result<&mut Receiving> {
    Ok(&mut required(consumer, "consumer")?.end)
}

/// Creates a ring under `name` and takes its receiving end, without waiting for a producer. `spec` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_consumer_create(
    name: *const c_char,
    spec: *const warpring_spec,
    consumer: Option<&mut MaybeUninit<*mut warpring_consumer>>,
) -> warpring_status {
    guard(|| {
        let consumer = cleared(consumer, "consumer")?;
        // SAFETY: the caller passes a C string and a spec, or nulls.
        let (name, spec) = unsafe { (text(name, "name")?, spec_from(spec)?) };
        *consumer = handle(Consumer::create(name, spec)?);
        Ok(())
    })
}

/// Takes a receiving end of the ring that a producer creates under `name`, waiting for it to appear.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_consumer_open(
    name: *const c_char,
    timeout: f64,
    consumer: Option<&mut MaybeUninit<*mut warpring_consumer>>,
) -> warpring_status {
    guard(|| {
        let consumer = cleared(consumer, "consumer")?;
        // SAFETY: the caller passes a C string or null.
        *consumer = handle(Consumer::open(unsafe { text(name, "name") }?, seconds(timeout)?)?);
        Ok(())
    })
}

/// Describes the ring.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_consumer_info(
    consumer: Option<&mut warpring_consumer>,
    info: *mut warpring_info,
) -> warpring_status {
    guard(|| {
        let found = receiving(consumer)?.get()?.info();
        // SAFETY: the caller passes a struct that is as long as it says, or null.
        unsafe { write_growing(info, &warpring_info::new(found, 0), "info") }
    })
}

/// Waits for a CPU end's next message, and describes it without taking it.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_peek(
    consumer: Option<&mut warpring_consumer>,
    timeout: f64,
    header: Option<&mut MaybeUninit<warpring_header>>,
) -> warpring_status {
    guard(|| {
        let (end, header) = (receiving(consumer)?.cpu()?, required(header, "header")?);
        header.write((&end.peek(seconds(timeout)?)?).into());
        Ok(())
    })
}

/// Receives a CPU end's next message into host memory. It must be exactly `length` bytes long and match
/// `expected`, or it stays in the ring. `expected` and `found` may be NULL, or the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_recv_into(
    consumer: Option<&mut warpring_consumer>,
    buffer: *mut c_void,
    length: usize,
    expected: *const warpring_header,
    timeout: f64,
    found: *mut warpring_header,
) -> warpring_status {
    guard(|| {
        let (end, timeout) = (receiving(consumer)?.cpu()?, seconds(timeout)?);
        // SAFETY: the caller passes that many bytes, or null.
        let buffer = unsafe { bytes_mut(buffer, length, "buffer") }?;
        // SAFETY: the caller passes a header or null, and this borrow ends before `found` is written.
        let header = match unsafe { expected.as_ref() } {
            // Only `recv_into` has the short path for a few bytes.
            None => end.recv_into(buffer, timeout),
            expected => end.recv_with(&header_from(expected, length)?, &mut [buffer], timeout),
        }?;
        if !found.is_null() {
            // SAFETY: the caller passes room for a header.
            unsafe { found.write((&header).into()) };
        }
        Ok(())
    })
}

/// Closes the end and frees the handle, which may be NULL. The producer gets WARPRING_CLOSED.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_consumer_free(consumer: Option<Box<warpring_consumer>>) {
    free(consumer);
}
