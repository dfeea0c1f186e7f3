//! Python's values as the parts of a message. What only a framework can do, such as making an array or copying
//! across strides, is in the package's `_values`.

mod array;
mod class;
mod fill;
mod forecast;
mod pack;
mod read;
mod shard;
mod streams;
mod unpack;

pub use array::{Access, Array};
pub use class::Class;
pub use fill::{Leeway, Target, mark_overwritten};
pub use forecast::{Forecast, Room};
pub use pack::Packed;
pub use read::is_plain_tensor;
pub use streams::Streams;
pub use unpack::{blank, build, check_classes, finished, view};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// As `get_or_try_init`, which would deadlock if a signal handler came back here from inside `make`.
pub fn cached<'a, T>(py: Python, cell: &'a PyOnceLock<T>, make: impl FnOnce() -> PyResult<T>) -> PyResult<&'a T> {
    if let Some(value) = cell.get(py) {
        return Ok(value);
    }
    let made = make()?;
    Ok(cell.get_or_init(py, || made))
}

/// A function in a module of `_values`, looked up once.
macro_rules! helper {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        let find = || Ok($py.import(concat!("warpring._values.", $module))?.getattr($name)?.unbind());
        $crate::values::cached($py, &FOUND, find)?.bind($py)
    }};
}
pub(crate) use helper;

pub fn type_name(value: &Bound<PyAny>) -> String {
    value.get_type().name().map_or_else(|_| "value".into(), |name| name.to_string())
}
