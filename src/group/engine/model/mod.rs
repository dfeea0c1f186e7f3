//! loom's checks of the collectives' protocols, for two ranks. They are models of the code, not the code.

mod copied;
mod low_latency;
mod rounds;
