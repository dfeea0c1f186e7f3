//! One word of one lane of cuda/kernels/collective/low_latency.cuh. Only rank 0 sends it, as in a broadcast, so nothing
//! but the stamps holds that rank back.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use loom::sync::atomic::{AtomicBool, AtomicU32, fence};

const KEY: u32 = 9;

#[derive(Default)]
struct Slot {
    stamps: [AtomicU32; 2],
    word: AtomicU32,
    escape: AtomicBool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Flaw {
    OneSlot,
    NoStamps,
    StaysFull,
    StaysEscaped,
    NoKernelEnd,
}

fn wait_until(is_ready: impl Fn() -> bool) {
    while !is_ready() {
        loom::thread::yield_now();
    }
}

fn explore(values: [u32; 3], flaw: Option<Flaw>) {
    let has = move |this| flaw == Some(this);
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let slots: Arc<[Slot; 2]> = Arc::default();
        let rank = |rank: usize| {
            let slots = slots.clone();
            move || {
                for (count, value) in (1..).zip(values) {
                    let slot = &slots[if has(Flaw::OneSlot) { 0 } else { count as usize % 2 }];
                    slot.stamps[rank].store(count, Relaxed);
                    if rank == 0 {
                        slot.word.store(value ^ KEY, Relaxed);
                        if value == KEY {
                            slot.escape.store(true, Relaxed);
                        }
                    }
                    wait_until(|| has(Flaw::NoStamps) || slot.stamps[1 - rank].load(Relaxed) >= count);
                    if rank == 1 {
                        wait_until(|| slot.word.load(Relaxed) != 0 || slot.escape.load(Relaxed));
                        if !has(Flaw::StaysEscaped) {
                            slot.escape.store(false, Relaxed);
                        }
                        assert_eq!(slot.word.load(Relaxed) ^ KEY, value);
                        if !has(Flaw::StaysFull) {
                            slot.word.store(0, Relaxed);
                        }
                    }
                    if !has(Flaw::NoKernelEnd) {
                        fence(AcqRel);
                    }
                }
            }
        };
        let other = loom::thread::spawn(rank(1));
        rank(0)();
        other.join().unwrap();
    });
}

#[test]
fn every_value_arrives_even_zero_and_the_key() {
    for values in [[1, 2, 3], [KEY, 0, 3], [1, KEY, KEY], [KEY; 3]] {
        explore(values, None);
    }
}

#[test]
fn each_part_of_the_protocol_is_needed() {
    for (values, flaw) in [
        ([1, 2, 3], Flaw::OneSlot),
        ([1, 2, 3], Flaw::NoStamps),
        ([1, 2, 3], Flaw::StaysFull),
        ([KEY, 2, 3], Flaw::StaysEscaped),
        ([KEY, 2, 3], Flaw::NoKernelEnd),
    ] {
        assert!(std::panic::catch_unwind(|| explore(values, Some(flaw))).is_err(), "{flaw:?}");
    }
}
