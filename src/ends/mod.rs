//! The ends that users hold. Each has one driver, fixed by its type, so that its cursor has one home.

mod channel;
mod consumer;
mod cpu;
mod device;
mod end_core;
mod explain;
mod failure;
mod gathering;
mod kernel;
mod lease;
mod listener;
mod message;
mod obstacle;
mod producer;
mod reservation;
mod share;
mod stream;
mod tail;
mod wait_set;

pub use channel::Channel;
pub use consumer::Consumer;
#[cfg(feature = "internals")]
pub(crate) use device::{Handover, config_for};
pub(crate) use end_core::EndCore;
pub(crate) use failure::spoiling_failure_of;
pub use kernel::{KernelConsumer, KernelProducer};
pub use lease::Lease;
pub use listener::{Event, Listener};
pub use message::Message;
pub use producer::Producer;
pub use reservation::Reservation;
pub use share::Loan;
pub(crate) use share::{Share, longest_carrier};
pub use stream::*;
pub(crate) use wait_set::WaitSet;
