//! Ranks and collectives. Every pair of ranks has a ring each way for collectives, and another pair for
//! its own messages.
//!
//! A collective is one or two *exchanges*. In an exchange each pair of ranks moves its data piece by piece
//! in step, and meets at least once. Every piece carries the sender's `Call`, so a rank that disagrees is
//! caught before its data is used.

mod call;
mod cpu;
mod device_links;
mod exchange;
mod fault;
mod host_links;
mod mesh;
#[cfg(test)]
mod model;
mod op;
mod reduce;
mod schedule;
mod stream;

pub use cpu::Group;
pub use op::{Number, Op};
pub use stream::StreamGroup;
pub use {
    call::Kind,
    device_links::DeviceLinks,
    exchange::{Collective, Span},
    host_links::HostLinks,
};

const MOST_RANKS: usize = crate::limits::RANKS.most as usize;
