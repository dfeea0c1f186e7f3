use std::sync::{Mutex, MutexGuard, PoisonError};

/// Nothing here leaves shared state half changed when it panics, so poison is no reason to stop.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
