//! Each rank's log of its last calls and its waits, and what the logs of a job say together.
//!
//! A process keeps the logs of all its ranks in one file in memory, so they cost it one descriptor. Only that process
//! and its kernels write there. The other ranks of a group map a log as they join, and an observer finds it under `/proc`.
//!
//! - `page` is the layout, and `file` where the pages lie.
//! - `writer` is a rank's own side, and `sampler` the thread that times the waits that no CPU sees.
//! - `reading` is a checked copy of one log, and `survey` all those of a user.
//! - `diagnosis` follows the waits to their ends, `habits` finds who has skipped a call, and `telling` puts that into words.

mod act;
mod diagnosis;
mod file;
mod habits;
mod page;
mod reading;
mod sampler;
mod survey;
mod telling;
mod writer;

pub use act::Act;
pub(crate) use act::Ranks;
pub(super) use file::LogView;
pub use sampler::{ask_to_explain_waits, explain_waits};
pub(super) use telling::{describe_rank, listed};
pub use writer::{Log, Open, Waiting};
#[cfg(feature = "cli")]
pub(crate) use {
    diagnosis::{Diagnosis, STUCK_AFTER},
    page::now,
    reading::{Logged, Wait},
    survey::{Group, Rank, Survey},
    telling::span,
    writer::chosen_folder,
};
