//! Everything that a broken peer controls: the handshake, and the headers and carriers in shared memory.
#![no_main]

use warpring::internals::{fuzz_handshake, fuzz_ring, fuzz_shares};

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input.split_first() {
    Some((kind, rest)) if kind % 3 == 0 => fuzz_handshake(rest),
    Some((kind, rest)) if kind % 3 == 1 => fuzz_shares(rest),
    Some((_, rest)) => fuzz_ring(rest),
    None => {}
});
