//! NCCL's functions that `warpring run` must see. This crate converts and routes, and src/nccl/ decides.
//!
//! A handle is always NCCL's own, since programs pass them to other libraries, and our state is in a table beside them.
//! Every function has the terms of NCCL's of the same name.

#![allow(non_snake_case, clippy::too_many_arguments, reason = "the functions are NCCL's")]

mod calls;
mod creation;
mod ending;
mod entry;
mod grouping;
mod table;
