//! A communicator's two fronts, which check types and borrow buffers.

mod cpu;
mod stream;

pub use cpu::Group;
pub use stream::StreamGroup;
