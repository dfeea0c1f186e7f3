//! A queue into which any process may put, and from which any may get. docs/protocol.md says how.

mod claims;
mod file;
mod get;
mod gpu;
mod handle;
mod list;
#[cfg(test)]
mod model;
mod public;
mod put;
mod readiness;
mod record;
mod segments;
mod view;

pub use file::QueueFile;
pub use get::Item;
pub use gpu::{FdStore, GpuPayload, PinnedView};
pub use handle::QueueHandle;
pub use public::Queue;
pub use put::Room;
pub use view::View;

const NAME: &str = "queue";
/// The number whose presence every getter shares.
const GETTERS: u64 = 0;
