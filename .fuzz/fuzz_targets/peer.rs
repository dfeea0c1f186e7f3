//! Everything that a broken peer controls: the handshake, and the headers in shared memory.
#![no_main]

use warpring::internals::{fuzz_handshake, fuzz_ring};

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input.split_first() {
    Some((kind, rest)) if kind % 2 == 0 => fuzz_handshake(rest),
    Some((_, rest)) => fuzz_ring(rest),
    None => {}
});
