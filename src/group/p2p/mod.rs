//! Messages between two ranks. A pair's rings are made when it first needs them.

mod channels;
mod rings;
pub mod tagged;
mod watched;

pub use channels::Channels;
pub use rings::PairRings;
