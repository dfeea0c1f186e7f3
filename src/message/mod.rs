//! A value of many parts as one message: a *manifest* that describes it, and then each array, a *leaf*.
//! docs/protocol.md has the format.

mod codec;
#[allow(missing_docs, reason = "only the bindings export it")]
mod leaf;
#[allow(missing_docs, reason = "only the bindings export it")]
mod manifest;
#[allow(missing_docs, reason = "only the bindings export it")]
mod placement;
mod value;

pub(crate) use leaf::Shape;
pub use leaf::{ElementType, Kind, Leaf};
pub use manifest::{Incoming, MOST_DEPTH, Manifest, Node, Object, Outgoing};
pub(crate) use placement::Run;
pub use placement::{Cut, Placement, Shard};
pub use value::Value;
