//! Ranks and collectives. Every pair of ranks has one connection, over which they share memory: a page of
//! control words for the whole group, an inbox for each rank, and any rings.
//!
//! A collective is one or two *exchanges*. In an exchange each pair of ranks moves its data piece by piece,
//! one in each *round*, and has at least one round. Every piece carries the sender's `Call`, so a rank that
//! disagrees is caught before its data is used.

mod call;
mod connect;
mod cpu;
mod device;
mod exchange;
mod fault;
mod fp8;
mod gate;
mod hold;
mod host;
#[allow(missing_docs, reason = "only the bindings export it")]
mod member;
#[allow(missing_docs, reason = "only the bindings export it")]
mod mesh;
#[cfg(test)]
mod model;
mod op;
mod page;
mod reduce;
mod relay;
mod rms_norm;
mod roster;
#[allow(missing_docs, reason = "only the bindings export it")]
mod shrink;
mod stream;
pub mod tagged;

pub use call::Kind;
pub use cpu::Group;
pub(crate) use device::DeviceCollectives;
#[cfg(feature = "internals")]
pub(crate) use device::FORCE_HOST_PATH;
pub use exchange::{Collective, Span};
pub(crate) use host::HostCollectives;
pub(crate) use member::ByPeer;
pub use member::Member;
pub use mesh::Mesh;
pub use op::{Number, Op};
pub use rms_norm::RmsNorm;
pub use stream::StreamGroup;

const MOST_RANKS: usize = crate::limits::RANKS.most as usize;
