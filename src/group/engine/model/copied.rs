//! One direction of a pair in src/group/engine/kernel/copies.rs, with two slots and a lag of one. Each rank's copies run in
//! its own order here, but as early as its events allow. The sender may give up at any round, and its copies go on.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::sync::atomic::{AtomicBool, AtomicU32, fence};

/// Each call's first round, and its pieces. One more round follows those. The second call starts in the slot in which the
/// first has ended.
const CALLS: [(u32, u32); 2] = [(1, 1), (3, 3)];

#[derive(Default)]
struct Pair {
    slots: [AtomicU32; 2],
    stamps: [AtomicU32; 2],
    has_failed: [AtomicBool; 2],
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Flaw {
    OneSlot,
    NoLastRound,
    NoLookAtFaults,
}

impl Pair {
    /// False if the peer has failed first.
    fn meet(&self, rank: usize, round: u32) -> bool {
        self.stamps[rank].store(round, Release);
        loop {
            let has_failed = self.has_failed[1 - rank].load(Acquire);
            match self.stamps[1 - rank].load(Acquire) >= round {
                false if !has_failed => loom::thread::yield_now(),
                has_come => return has_come,
            }
        }
    }
}

fn explore(gives_up_at: u32, flaw: Option<Flaw>) {
    let has = move |this| flaw == Some(this);
    let slot_of = move |piece: u32| if has(Flaw::OneSlot) { 0 } else { piece as usize % 2 };
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let pair = Arc::new(Pair::default());
        let sender = loom::thread::spawn({
            let pair = pair.clone();
            move || {
                let mut is_sound = true;
                let rounds = |(first, pieces)| (0..=pieces).map(move |step| (first + step, step, step == pieces));
                for (round, step, is_last) in CALLS.into_iter().flat_map(rounds) {
                    if !is_last {
                        // A copy follows the end of the kernel before it.
                        fence(Release);
                        pair.slots[slot_of(step)].store(round, Relaxed);
                    }
                    if is_sound && round == gives_up_at {
                        pair.stamps[0].store(round, Release);
                        pair.has_failed[0].store(true, Release);
                        is_sound = false;
                    }
                    is_sound = is_sound && (is_last && has(Flaw::NoLastRound) || pair.meet(0, round));
                }
            }
        });
        for (first, pieces) in CALLS {
            let read = |piece| pair.meet(1, first + piece).then(|| pair.slots[slot_of(piece)].load(Relaxed));
            let found: Option<Vec<_>> = (0..pieces).map(read).collect();
            fence(Acquire);
            let is_kept = has(Flaw::NoLookAtFaults) || !pair.has_failed[0].load(Acquire);
            match found.filter(|_| is_kept && (has(Flaw::NoLastRound) || pair.meet(1, first + pieces))) {
                Some(found) => assert!(found.into_iter().eq(first..first + pieces)),
                None => break,
            }
        }
        pair.has_failed[1].store(true, Release);
        sender.join().unwrap();
    });
}

#[test]
fn a_call_that_succeeds_has_read_its_own_pieces_wherever_the_sender_gives_up() {
    (0..=6).for_each(|round| explore(round, None));
}

#[test]
fn each_part_of_the_protocol_is_needed() {
    for (round, flaw) in [(0, Flaw::OneSlot), (0, Flaw::NoLastRound), (2, Flaw::NoLookAtFaults)] {
        assert!(std::panic::catch_unwind(|| explore(round, Some(flaw))).is_err(), "{flaw:?}");
    }
}
