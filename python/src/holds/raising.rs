//! Raising an error in a thread that is blocked, before it runs its next line of Python.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCFunction, PyType};
use warpring::Error;

use super::threads::{Thread, ThreadId};
use crate::sync::lock;

/// What the main thread has yet to raise, and the threads that it must first pass that on to.
static OWED: Mutex<Option<(Error, Vec<Thread>)>> = Mutex::new(None);

/// It needs no lock of the interpreter's, which the main thread may be holding. Says whether it will be raised.
pub fn in_main(error: &Error, others: Vec<Thread>) -> bool {
    extern "C" fn raise(_: *mut c_void) -> c_int {
        Python::attach(|py| take_from_main(py).map(|error| super::raise(error).restore(py)).map_or(0, |()| -1))
    }
    *lock(&OWED) = Some((error.clone(), others));
    // SAFETY: any thread may call both, and the second while the interpreter is running.
    unsafe {
        pyo3::ffi::Py_IsInitialized() != 0 && pyo3::ffi::Py_AddPendingCall(Some(raise), std::ptr::null_mut()) == 0
    }
}

/// The caller raises it.
pub fn take_from_main(py: Python) -> Option<Error> {
    let (error, others) = lock(&OWED).take()?;
    _ = in_threads(py, &error, &others);
    Some(error)
}

/// The main thread is getting the error another way, and a second could land in its handler.
pub fn cancel_in_main() {
    lock(&OWED).take();
}

pub fn is_own_thread(py: Python) -> PyResult<bool> {
    let name: String = py.import("threading")?.call_method0("current_thread")?.getattr("name")?.extract()?;
    Ok(name.starts_with("warpring "))
}

pub fn python_threads(py: Python) -> PyResult<Vec<ThreadId>> {
    let ids =
        py.import("threading")?.call_method0("enumerate")?.try_iter()?.map(|it| it?.getattr("native_id")?.extract());
    Ok(ids.collect::<PyResult<Vec<Option<_>>>>()?.into_iter().flatten().collect())
}

/// In those of `threads` that are Python's, other than the main one. It runs no Python code, during which one of
/// them could take the interpreter's lock.
pub fn in_threads(py: Python, error: &Error, threads: &[Thread]) -> PyResult<()> {
    if threads.is_empty() {
        return Ok(());
    }
    // Python takes only a class here, but raises whatever calling that gives.
    let error = error.clone();
    let make = PyCFunction::new_closure(py, None, None, move |arguments, _| {
        super::raise(error.clone()).into_value(arguments.py())
    })?;
    let members = [("__new__", make)].into_py_dict(py)?;
    let class = py.get_type::<PyType>().call1(("Failure", (py.get_type::<PyException>(),), members))?;
    for thread in threads.iter().filter(|thread| !thread.is_main() && !thread.is_autograd()) {
        // SAFETY: the interpreter's lock is held, and the call keeps the class.
        unsafe { pyo3::ffi::PyThreadState_SetAsyncExc(thread.handle as _, class.as_ptr()) };
    }
    Ok(())
}
