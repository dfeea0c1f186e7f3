//! Rounds with a fence.
//!
//! Without `swaps` it is one lane of cuda/kernels/collective/rounds.cuh, and `tests/host/ptx.rs` checks that the
//! kernels have these orderings. With `swaps` it is `cpu::link`, whose two buffers change hands and whose call
//! is a word beside the stamp.

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU32;

#[derive(Default)]
struct Slot {
    stamp: AtomicU32,
    call: AtomicU32,
    payload: UnsafeCell<u32>,
}

// SAFETY: loom reports every unordered access to a payload.
unsafe impl Sync for Slot {}

fn explore(slots: u32, swaps: bool, store: Ordering, load: Ordering) {
    loom::model(move || {
        let inboxes: Arc<[[Slot; 2]; 2]> = Arc::default();
        let rank = |rank: usize| {
            let inboxes = inboxes.clone();
            move || {
                for count in 1..=3 {
                    let [inbound, outbound] = [rank, 1 - rank].map(|owner| &inboxes[owner][(count % slots) as usize]);
                    let [read, filled] = if swaps {
                        [0, 1].map(|turn| &inboxes[(rank + turn + count as usize) % 2][0])
                    } else {
                        [inbound, outbound]
                    };
                    // SAFETY: loom checks it.
                    filled.payload.with_mut(|payload| unsafe { *payload = count });
                    if swaps {
                        outbound.call.store(count, Relaxed);
                    }
                    outbound.stamp.store(count, store);
                    while inbound.stamp.load(load) < count {
                        loom::thread::yield_now();
                    }
                    // The code waits for exactly this count, which a later round must not have overwritten.
                    assert_eq!(inbound.stamp.load(Relaxed), count);
                    assert!(!swaps || inbound.call.load(Relaxed) == count);
                    // SAFETY: loom checks it.
                    assert_eq!(read.payload.with(|payload| unsafe { *payload }), count);
                }
            }
        };
        let other = loom::thread::spawn(rank(1));
        rank(0)();
        other.join().unwrap();
    });
}

#[test]
fn a_stamp_frees_the_slot_of_the_round_before() {
    explore(2, false, Release, Acquire);
    explore(2, true, Release, Acquire);
}

#[test]
fn one_slot_or_a_weaker_stamp_is_a_race() {
    for (slots, store, load) in [(1, Release, Acquire), (2, Relaxed, Acquire), (2, Release, Relaxed)] {
        for swaps in [false, true] {
            let outcome = std::panic::catch_unwind(|| explore(slots, swaps, store, load));
            assert!(outcome.is_err(), "{slots} {swaps} {store:?} {load:?}");
        }
    }
}
