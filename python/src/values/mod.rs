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
mod wanted;

pub use array::{Access, Array};
pub use class::Class;
pub use fill::{Leeway, Target, mark_overwritten};
pub use forecast::{Forecast, Room};
pub use pack::Packed;
pub use read::is_plain_tensor;
pub use shard::Shard;
pub use streams::Streams;
pub use unpack::{blank, build, check_classes, finished, view};
pub use wanted::Wants;

use pyo3::prelude::*;

pub fn type_name(value: &Bound<PyAny>) -> String {
    value.get_type().name().map_or_else(|_| "value".into(), |name| name.to_string())
}
