//! What the crate logs, handed to Python's logger `warpring`.
//!
//! A thread that logs may hold a lock that the GIL's holder is waiting for, so it must not take the GIL, as the usual
//! bridges do. It queues the record for the main thread instead.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crossbeam_queue::SegQueue;
use log::{Level, LevelFilter, Log, Metadata, Record};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// While the main thread runs no Python, this many wait. Only warnings and errors may fill the second half.
const MOST_WAITING: usize = 1024;

/// The target of a warning that the main thread may never get to, so that a thread of its own hands it over.
const STUCK: &str = "warpring::stuck";

static LOGGER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
/// Python's number for each level, and the text.
static WAITING: SegQueue<(u8, String)> = SegQueue::new();
/// Python has room for few pending calls, and a held stream's error needs one. So only one at a time is for records.
static IS_PENDING: AtomicBool = AtomicBool::new(false);

struct ToPython;

impl Log for ToPython {
    fn enabled(&self, metadata: &Metadata) -> bool {
        let room = if metadata.level() <= Level::Warn { MOST_WAITING } else { MOST_WAITING / 2 };
        metadata.target().starts_with("warpring") && WAITING.len() < room
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let level = match record.level() {
            Level::Error => 40,
            Level::Warn => 30,
            Level::Info => 20,
            Level::Debug | Level::Trace => 10,
        };
        WAITING.push((level, record.args().to_string()));
        if record.target() == STUCK {
            _ = std::thread::Builder::new().name("warpring warning".into()).spawn(|| Python::try_attach(flush_aside));
        }
        if !IS_PENDING.swap(true, SeqCst) {
            // SAFETY: any thread may call both, and the second while the interpreter is running.
            let is_pending = unsafe {
                pyo3::ffi::Py_IsInitialized() != 0
                    && pyo3::ffi::Py_AddPendingCall(Some(deliver), std::ptr::null_mut()) == 0
            };
            if !is_pending {
                IS_PENDING.store(false, SeqCst);
            }
        }
    }

    fn flush(&self) {}
}

extern "C" fn deliver(_: *mut c_void) -> c_int {
    IS_PENDING.store(false, SeqCst);
    // An exception here is the program's own, such as KeyboardInterrupt.
    Python::attach(|py| flush_log(py).map_err(|error| error.restore(py)).map_or(-1, |()| 0))
}

fn flush_aside(py: Python) {
    _ = flush_log(py).map_err(|error| error.write_unraisable(py, None));
}

#[pyfunction]
fn flush_log(py: Python) -> PyResult<()> {
    while let Some((level, text)) = WAITING.pop() {
        LOGGER.get(py).expect("it is set before the first record").call_method1(py, "log", (level, "%s", text))?;
    }
    Ok(())
}

pub fn start(module: &Bound<PyModule>) -> PyResult<()> {
    let py = module.py();
    LOGGER.get_or_try_init(py, || py.import("logging")?.call_method1("getLogger", ("warpring",)).map(Bound::unbind))?;
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(flush_log, module)?,))?;
    // This module has its own copy of `log`, so no other extension can have set it.
    if log::set_logger(&ToPython).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
    Ok(())
}
