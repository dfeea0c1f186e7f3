//! An end whose driver is chosen at run time. The command, C and Python share these.

mod consumer;
mod drive;
mod producer;

pub use consumer::Consumer;
pub use drive::{Drive, Driven, Slot};
pub use producer::Producer;
