//! A communicator's two fronts, which check types and borrow buffers.

mod cpu;
mod experts;
mod stream;

pub use cpu::Group;
pub use experts::{Picks, Routing, StreamPicks};
pub use stream::StreamGroup;
