//! `warpring._native`: Python's values in, the Rust crate's calls out. It is no part of the public API.

mod arguments;
mod assembly;
mod channel;
mod collective;
mod errors;
mod exceptions;
mod exit;
mod experts;
mod frameworks;
mod group;
mod guarded;
mod holds;
mod in_place;
mod interrupts;
mod keep_alive;
mod kernel_end;
mod logging;
mod pool;
mod queue;
mod readiness;
mod receiver;
mod rms_norm;
mod roster;
mod sender;
mod side_stream;
mod slot;
mod sync;
mod tagged;
mod taken;
mod values;
mod watch;

use std::ffi::OsString;

use pyo3::prelude::*;
use warpring::bindings::ElementType;

/// Runs the `warpring` command.
#[pyfunction]
fn run_command(py: Python, launcher: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| warpring::cli::run(launcher, arguments))
}

/// For tests: the GPU memory that the library has mapped in this process and can share.
#[pyfunction]
fn shared_gpu_bytes() -> usize {
    warpring::bindings::mapped_gpu_bytes().shared
}

// It has never run without the GIL, so a free-threaded Python turns that on for it.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    exceptions::register(module)?;
    logging::start(module)?;
    holds::install();
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    module.add_function(wrap_pyfunction!(shared_gpu_bytes, module)?)?;
    let dtypes = ElementType::all_known().map(|dtype| ElementType::Known(dtype).name().map(String::from));
    module.add("DTYPES", dtypes.collect::<Vec<_>>())?;
    module.add_function(wrap_pyfunction!(arguments::whole_number, module)?)?;
    module.add_function(wrap_pyfunction!(values::is_plain_tensor, module)?)?;
    module.add_function(wrap_pyfunction!(experts::routing_layout, module)?)?;
    module.add_function(wrap_pyfunction!(channel::open_channel, module)?)?;
    module.add_function(wrap_pyfunction!(roster::folder_of_names, module)?)?;
    let free_held_streams = wrap_pyfunction!(holds::free_held_streams, module)?;
    module.py().import("atexit")?.call_method1("register", (free_held_streams,))?;
    module.add_function(wrap_pyfunction!(exit::note_loss, module)?)?;
    module.add_function(wrap_pyfunction!(pool::note_capture, module)?)?;
    module.add_function(wrap_pyfunction!(watch::watching, module)?)?;
    module.add_class::<group::NativeGroup>()?;
    module.add_class::<side_stream::SideStream>()?;
    module.add_class::<side_stream::Mark>()?;
    module.add_class::<tagged::Matcher>()?;
    module.add_class::<roster::Roster>()?;
    module.add_class::<roster::RemoteCall>()?;
    module.add_class::<tagged::Transfer>()?;
    module.add_class::<channel::Listener>()?;
    module.add_class::<arguments::EndInfo>()?;
    module.add_class::<assembly::Suppliers>()?;
    module.add_class::<values::Shard>()?;
    module.add_class::<in_place::Borrowing>()?;
    module.add_class::<in_place::Reservation>()?;
    module.add_class::<kernel_end::KernelEnd>()?;
    module.add_class::<pool::Loan>()?;
    module.add_class::<pool::Pool>()?;
    module.add_class::<queue::QueueFiles>()?;
    module.add_class::<queue::QueueEnd>()?;
    module.add_class::<receiver::Receiver>()?;
    module.add_class::<sender::Sender>()?;
    module.add_class::<slot::Slot>()
}
