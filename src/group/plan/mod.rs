//! From a task to a plan. Nothing here touches memory or a GPU.
//!
//! A collective is one or two *exchanges*. In an exchange each pair of ranks moves its data piece by piece, one in each
//! *round*, and has at least one round. Every piece carries the sender's `Call`, so a rank that disagrees is caught
//! before its data is used.

mod call;
mod collective;
mod exchange;
mod experts;
mod in_place;
#[cfg(test)]
mod link_loads;
mod listed;
mod op;
mod relay;
mod rms_norm;
mod select;
mod span;
mod switch;
mod topology;
mod tuning;
mod way;

pub(super) use call::Call;
pub use call::Kind;
pub(crate) use call::Topic;
pub use collective::Collective;
pub(super) use exchange::{Exchange, Parts};
pub use experts::{Experts, Side, Step};
pub(super) use experts::{STRETCH, Switching, select_experts};
pub(super) use in_place::InPlace;
pub(super) use listed::{Entry, select_batch};
pub(crate) use listed::{MOST_LISTED, mix};
pub(super) use op::Reduction;
pub use op::{Number, Op};
pub(super) use relay::{RELAY_BYTES, Relay};
pub use rms_norm::RmsNorm;
pub use select::Task;
pub(super) use select::{Algorithm, Bands, Plan, select, select_by};
pub use span::Span;
pub use switch::Switch;
pub(super) use switch::TableLayout;
pub(super) use topology::{LOW_LATENCY_SLOT, MOST_LANES, Path, RankInfo, Topology};
pub(super) use tuning::{COPIED_SLOTS, LowLatency, MOST_NORM_MOVERS, MOST_THREADS, Pipeline, STRIP, UNIT, WARP};
pub(super) use way::{Choices, Transport};
pub(crate) use way::{TUNED_KINDS, TUNED_LENGTHS, Way};
