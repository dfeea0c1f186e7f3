//! Linux, with one rule added: a forked child inherits none of our descriptors or mappings.

mod fd;
pub(crate) mod fork;
pub(crate) mod futex;
mod headroom;
mod mapping;
pub(crate) mod socket;
mod thread;

pub(crate) use fd::Fd;
pub(crate) use headroom::headroom;
pub(crate) use mapping::Mapping;
pub(crate) use thread::spawn;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Nothing here leaves shared state half changed when it panics, so poison is no reason to stop.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
