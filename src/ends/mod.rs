//! The ends that users hold. Each has one driver, fixed by its type, so that its cursor has one home.

mod consumer;
mod cpu;
mod device;
mod explain;
mod kernel;
mod lease;
mod message;
mod owner;
mod producer;
mod reach;
mod reservation;
mod stream;

pub use consumer::Consumer;
pub(crate) use device::DeviceEnd;
#[cfg(feature = "internals")]
pub(crate) use device::{Handover, config_for};
pub use kernel::{KernelConsumer, KernelProducer};
pub use lease::Lease;
pub use message::Message;
#[cfg(feature = "internals")]
pub(crate) use owner::Owner;
pub use producer::Producer;
pub(crate) use reach::FORCE_HOST_PATH;
#[cfg(feature = "internals")]
pub(crate) use reach::{FORCE_PEER_PATH, stores_arrive};
pub use reservation::Reservation;
pub use stream::*;
