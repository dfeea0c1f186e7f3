//! The process's exit status. Python's own exit handlers are not told it, and cannot change it.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, Once};
use std::time::Duration;

use pyo3::prelude::*;
use warpring::Error;
use warpring::bindings::{PerProcess, Producer};

use crate::errors::Outcome;
use crate::sync::lock;

/// One of the program's own exit handlers may be waiting for a consumer.
const EXITS_WITHIN: Duration = Duration::from_secs(10);

/// It is told whether the process has succeeded.
type Left = Box<dyn FnOnce(bool) + Send>;

static LEFT: PerProcess<Mutex<Vec<Left>>> = PerProcess::new();
static HAS_LOST: PerProcess<AtomicBool> = PerProcess::new();

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Closes `end` as the process exits, or aborts it unless the status is zero. `kept` is never dropped.
pub fn close_with_process(end: Producer, grace: Duration, has_sent: bool, kept: impl Send) -> Outcome {
    std::mem::forget(kept);
    end_with_process(move |has_succeeded| {
        if !has_succeeded {
            end.abort();
        } else if let (Err(error), true) = (end.close(grace), has_sent) {
            eprintln!("warpring: messages were not delivered: {error}");
            // A consumer that has closed did not want them.
            HAS_LOST.get().fetch_or(!matches!(error, Error::Closed { .. }), Relaxed);
        }
    });
    Ok(())
}

/// `ending` is told whether the status is zero.
pub fn end_with_process(ending: impl FnOnce(bool) + Send + 'static) {
    static HANDLER: Once = Once::new();
    lock(LEFT.get()).push(Box::new(ending));
    HANDLER.call_once(|| {
        watch_status();
        _ = std::thread::Builder::new().name("warpring exit".into()).spawn(|| {
            std::thread::sleep(EXITS_WITHIN);
            // SAFETY: any thread may ask.
            if unsafe { pyo3::ffi::Py_IsInitialized() } != 0 {
                end_rings(false);
            }
        });
    });
}

/// A status of zero becomes 1.
#[pyfunction]
pub fn note_loss() {
    if !HAS_LOST.get().swap(true, Relaxed) {
        watch_status();
    }
}

/// Handlers run in reverse order, so this one comes before the CUDA driver's.
fn watch_status() {
    extern "C" fn finish(status: c_int, _: *mut c_void) {
        end_rings(status & 0xff == 0);
        if status & 0xff == 0 && HAS_LOST.get().load(Relaxed) {
            // SAFETY: the C library goes on with the remaining handlers, and takes the last status.
            unsafe { nix::libc::exit(1) }
        }
    }
    // SAFETY: the module is never unloaded.
    unsafe { on_exit(finish, std::ptr::null_mut()) };
}

fn end_rings(has_succeeded: bool) {
    let endings = std::mem::take(&mut *lock(LEFT.get()));
    endings.into_iter().for_each(|ending| ending(has_succeeded));
}
