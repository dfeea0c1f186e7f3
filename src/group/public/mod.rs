//! A communicator's two fronts, which check types and borrow buffers.

mod cpu;
mod experts;
mod stream;

pub use cpu::Group;
#[cfg(feature = "bindings")]
pub(crate) use experts::counts_and_ends;
pub use experts::{Picks, Routing};
pub use stream::StreamGroup;
