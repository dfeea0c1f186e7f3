//! Everything that needs only Linux.

mod assembly;
mod broadcast;
mod broken_peer;
mod channels;
mod cli;
#[path = "../common/mod.rs"]
mod common;
mod communicators;
mod experts;
mod faults;
mod groups;
mod layers;
mod messages;
mod names;
mod pools;
mod ptx;
mod queue_model;
mod queues;
mod readiness;
mod rms_norm;
mod shrinking;
mod tagged;
mod values;
mod verify;
