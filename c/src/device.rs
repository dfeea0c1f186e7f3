//! The calls that stream ends and kernel ends share.

use warpring::bindings::Driven;

use crate::arguments::seconds;
use crate::consumer::{receiving, warpring_consumer};
use crate::producer::{sending, warpring_producer};
use crate::status::{guard, warpring_status};

/// How long one wait on the GPU may last, for a stream end's later calls or a kernel end's later
/// configs. It starts at 60 s.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_producer_set_timeout(
    producer: Option<&mut warpring_producer>,
    timeout: f64,
) -> warpring_status {
    guard(|| {
        match sending(producer)?.get()? {
            Driven::Stream(end) => end.set_timeout(seconds(timeout)?),
            Driven::Kernel(end) => end.set_timeout(seconds(timeout)?),
            other => return Err(other.refusal().into()),
        }
        Ok(())
    })
}

/// As warpring_producer_set_timeout.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_consumer_set_timeout(
    consumer: Option<&mut warpring_consumer>,
    timeout: f64,
) -> warpring_status {
    guard(|| {
        match receiving(consumer)?.get()? {
            Driven::Stream(end) => end.set_timeout(seconds(timeout)?),
            Driven::Kernel(end) => end.set_timeout(seconds(timeout)?),
            other => return Err(other.refusal().into()),
        }
        Ok(())
    })
}

/// The first failure so far of a stream or kernel end. It does not wait for the GPU.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_producer_check(producer: Option<&mut warpring_producer>) -> warpring_status {
    guard(|| match sending(producer)?.get()? {
        Driven::Stream(end) => Ok(end.check()?),
        Driven::Kernel(end) => Ok(end.check()?),
        other => Err(other.refusal().into()),
    })
}

/// As warpring_producer_check.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_consumer_check(consumer: Option<&mut warpring_consumer>) -> warpring_status {
    guard(|| match receiving(consumer)?.get()? {
        Driven::Stream(end) => Ok(end.check()?),
        Driven::Kernel(end) => Ok(end.check()?),
        other => Err(other.refusal().into()),
    })
}
