//! The C library. It converts arguments and errors, and leaves the rest to the `warpring` crate.
//!
//! The doc comments of public items become `include/warpring.h`, and `cbindgen.toml` has the rules
//! that every call relies on. A name, number or field that has been released never changes.

#![allow(non_camel_case_types, reason = "the types have their C names")]

mod arguments;
mod end;
mod status;

// The header lists the calls in this order, which the blank lines keep from rustfmt.
mod dtype;
mod header;
mod spec;

mod producer;

mod consumer;
mod in_place;
mod stream;

mod pool;

mod kernel;

mod device;

mod channel;

mod group;

mod collectives;

mod group_handle;
mod subgroups;
mod tagged;
