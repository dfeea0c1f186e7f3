//! Linux, with one rule added: a forked child inherits none of our descriptors or mappings, except a queue's.
//! It gets a private view of a pool's.

mod bell;
pub(crate) mod chores;
mod fd;
pub(crate) mod fork;
pub(crate) mod futex;
mod headroom;
pub(crate) mod heirs;
mod mapping;
mod presence;
pub(crate) mod socket;
mod thread;

pub(crate) use bell::{Bell, UntilRung};
pub(crate) use fd::Fd;
pub(crate) use headroom::headroom;
pub(crate) use mapping::{Bequest, Mapping, commit, private_view, require_headroom, view_to_read};
pub(crate) use presence::Presence;
pub use thread::spawn;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Nothing here leaves shared state half changed when it panics, so poison is no reason to stop.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
