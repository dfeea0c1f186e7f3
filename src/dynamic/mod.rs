//! An end or a group whose driver is chosen at run time. The command, C and Python share these.

mod consumer;
mod drive;
mod group;
mod producer;

pub use consumer::Consumer;
pub use drive::{Drive, Driven, Slot};
pub use group::Group;
pub use producer::Producer;
