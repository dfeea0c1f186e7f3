//! Ends and groups whose driver is chosen at run time, for the command, C and Python.

mod group;

pub use group::Group;
