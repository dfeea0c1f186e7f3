//! Ranks and collectives. A `Communicator` owns all that one rank has of a group, and its parts are in layers.
//! From the lowest:
//!
//! - `plan` turns a task into what each pair of ranks moves, and chooses the algorithm. It is pure data.
//! - `log` is each rank's record of its calls and waits, and what observers and errors make of those.
//! - `control` is what the ranks' CPUs share: connections, one page of words, first causes, meetings and new groups.
//! - `window` is memory that every rank has mapped.
//! - `engine` runs a plan, on the CPU or with kernels.
//! - `p2p` is messages between two ranks.
//! - `comm` is the owner, and `public` its typed fronts.

#[allow(missing_docs, reason = "only the bindings export it")]
mod comm;
#[allow(missing_docs, reason = "only the bindings export it")]
mod control;
mod engine;
mod handle;
#[allow(missing_docs, reason = "only the bindings export it")]
#[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "the command shows the rest"))]
pub(crate) mod log;
#[allow(missing_docs, reason = "only the bindings export it")]
mod p2p;
mod plan;
mod public;
mod window;

pub use comm::{Communicator, Options};
pub use control::{Member, Mesh};
pub use handle::GroupHandle;
pub use p2p::{PairRings, tagged};
pub use plan::{Collective, Experts, Kind, Number, Op, RmsNorm, Side, Span, Step, Switch, Task};
pub(crate) use plan::{MOST_LISTED, Topic, mix};
pub use public::{Group, Picks, Routing, StreamGroup, StreamPicks};

pub(crate) const MOST_RANKS: usize = crate::limits::RANKS.most as usize;
