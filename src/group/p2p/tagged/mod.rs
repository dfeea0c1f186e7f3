//! Tagged messages between the ranks of a group. docs/protocol.md describes what crosses the rings.
//!
//! A send or a receive is *posted* to the rank's `Matcher`, which gives back a `Transfer` to wait for.
//! `Posted` lists what has been posted. A *route* is one direction between this rank and one other, and a
//! `Mover` takes its messages across in steps. The thread that waits for a transfer makes those steps itself
//! if it can, and otherwise the route's own thread does. On a GPU a step only queues its piece.
//!
//! - A transfer finishes only when no step can touch its memory any more. Its mark then follows what they queued.
//! - A mover's lock is taken before the table's, and nothing waits or copies under the table's.
//! - Only a receive that its caller is waiting for waits on the GPU, and only for a send that is queued already.

mod batch;
mod blocking;
mod buffer;
mod captured;
mod copier;
mod driver;
mod ending;
mod gpu_routes;
mod gpu_watch;
mod matcher;
mod own_route;
mod peers;
mod posted;
mod record;
mod recv_queue;
mod send_queue;
mod shared;
mod transfer;
mod unloader;

pub use batch::Message;
pub use buffer::{Buffer, Element};
pub use matcher::Matcher;
pub use transfer::Transfer;
