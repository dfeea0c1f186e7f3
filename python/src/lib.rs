//! `warpring._native`: addresses and headers in, the Rust crate's calls out. It trusts the package's
//! Python code for every address, and is no part of the public API.

mod arguments;
mod dlpack;
mod errors;
mod group;
mod guarded;
mod meeting;
mod queue;
mod receiver;
mod sender;
mod slot;
mod tagged;

use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

/// Runs the `warpring` command.
#[pyfunction]
fn run_command(py: Python, launcher: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| warpring::cli::run(launcher, arguments))
}

/// A `bytes` that a receive has yet to fill, and its address.
#[pyfunction]
fn blank_bytes(py: Python<'_>, len: isize) -> PyResult<(Bound<'_, PyBytes>, usize)> {
    // SAFETY: a null source makes a new object whose contents are left to its maker.
    let blank =
        unsafe { Bound::from_owned_ptr_or_err(py, pyo3::ffi::PyBytes_FromStringAndSize(std::ptr::null(), len)) };
    let blank = blank?.cast_into::<PyBytes>()?;
    // SAFETY: it is a `bytes`.
    let address = unsafe { pyo3::ffi::PyBytes_AsString(blank.as_ptr()) } as usize;
    Ok((blank, address))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    errors::register(module)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    module.add_function(wrap_pyfunction!(blank_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(dlpack::describe_dlpack, module)?)?;
    module.add_function(wrap_pyfunction!(group::address_of, module)?)?;
    module.add_function(wrap_pyfunction!(slot::overwrite, module)?)?;
    module.add_function(wrap_pyfunction!(meeting::open_channel, module)?)?;
    module.add_function(wrap_pyfunction!(tagged::folder_of_names, module)?)?;
    module.add_class::<group::Links>()?;
    module.add_class::<tagged::Postbox>()?;
    module.add_class::<tagged::Transfer>()?;
    module.add_class::<meeting::Listener>()?;
    module.add_class::<queue::Mailbox>()?;
    module.add_class::<queue::Place>()?;
    module.add_class::<queue::Putter>()?;
    module.add_class::<queue::Getter>()?;
    module.add_class::<receiver::Receiver>()?;
    module.add_class::<sender::Sender>()?;
    module.add_class::<slot::Slot>()
}
