//! Tagged messages between the ranks of a group. docs/protocol.md describes what crosses the rings.
//!
//! A send or a receive is *posted* to the rank's `Matcher`, which gives back a `Transfer` to wait for. The
//! `Posted` lists what has been posted. A *route* is one direction between this rank and one other, and a
//! `Mover` takes its messages across in steps. The thread that waits for a transfer makes those steps itself
//! if it can, and otherwise the route's own thread does.
//!
//! - A transfer finishes only when no step can touch its memory any more.
//! - A mover's lock is taken before the table's, and nothing waits or copies under the table's.
//! - Nothing waits on a GPU. A copy is queued only when both of its sides are ready.

mod blocking;
mod buffer;
mod copier;
mod driver;
mod matcher;
mod peers;
mod posted;
mod record;
mod recv_queue;
mod send_queue;
mod transfer;
mod unloader;

pub use buffer::{Buffer, Element};
pub use matcher::Matcher;
pub use transfer::Transfer;
