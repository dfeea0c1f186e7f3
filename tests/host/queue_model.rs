//! A ring must behave as a plain queue with a budget of slots.

use std::collections::{BTreeSet, VecDeque};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use warpring::internals::starting_at;
use warpring::{Error, Header, RingSpec};

use crate::common::*;

#[derive(Debug, Clone)]
enum Step {
    Send(usize),
    Reserve(usize, bool),
    Recv,
    RecvInto,
    Borrow,
    Release(usize),
    Skip,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => prop_oneof![0..20usize, 0..130usize].prop_map(Step::Send),
        1 => (0..33usize, any::<bool>()).prop_map(|(length, publishes)| Step::Reserve(length, publishes)),
        1 => Just(Step::Recv),
        1 => Just(Step::RecvInto),
        1 => Just(Step::Borrow),
        1 => any::<usize>().prop_map(Step::Release),
        1 => Just(Step::Skip),
    ]
}

const SLOT_BYTES: usize = 32;

#[derive(Default)]
struct Queue {
    next: usize,
    /// Positions that are published and not released.
    taken: BTreeSet<usize>,
    messages: VecDeque<(std::ops::Range<usize>, Vec<u8>)>,
}

impl Queue {
    fn positions(&self, length: usize) -> std::ops::Range<usize> {
        self.next..self.next + length.div_ceil(SLOT_BYTES).max(1)
    }

    fn has_room(&self, length: usize, slots: usize) -> bool {
        self.positions(length).end - self.taken.first().unwrap_or(&self.next) <= slots
    }

    fn push(&mut self, payload: Vec<u8>) {
        let positions = self.positions(payload.len());
        self.next = positions.end;
        self.taken.extend(positions.clone());
        self.messages.push_back((positions, payload));
    }

    fn pop(&mut self) -> Option<Vec<u8>> {
        let (positions, payload) = self.messages.pop_front()?;
        self.taken.retain(|position| !positions.contains(position));
        Some(payload)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_ring_is_a_queue(
        steps in prop::collection::vec(step(), 0..200),
        slots in prop_oneof![Just(1usize), Just(4), Just(8)],
        start in prop_oneof![Just(0u64), Just((1 << 24) - 9), Just((1 << 31) - 20), Just((1 << 32) - 20)],
        broadcast: bool,
    ) {
        let spec = starting_at(RingSpec::new().slots(slots).slot_bytes(SLOT_BYTES), start);
        let (mut tx, mut rx) = ends(&Scene::new().name("r"), if broadcast { spec.broadcast() } else { spec });
        let (mut queue, mut leases) = (Queue::default(), Vec::new());
        for (seed, step) in (0..).zip(steps) {
            let waiting = queue.messages.front().map(|(positions, payload)| (positions.start, payload.len()));
            match (step, waiting) {
                (Step::Send(length), _) => {
                    prop_assert_eq!(tx.try_send(&filled(length, seed)).is_ok(), queue.has_room(length, slots));
                    if queue.has_room(length, slots) {
                        queue.push(filled(length, seed));
                    }
                }
                (Step::Reserve(length, publishes), _) => {
                    let slot = tx.try_reserve(length);
                    prop_assert_eq!(slot.is_ok(), queue.has_room(length, slots));
                    if let Ok(mut slot) = slot {
                        slot.copy_from_slice(&filled(length, seed));
                        if publishes {
                            slot.publish().unwrap();
                            queue.push(filled(length, seed));
                        }
                    }
                }
                (Step::Recv, _) => prop_assert_eq!(rx.try_recv().ok().map(|message| message.to_vec()), queue.pop()),
                (Step::RecvInto, Some((_, length))) => {
                    let mut buffer = vec![0; length];
                    prop_assert_eq!(rx.recv_into(&mut buffer, LONG).unwrap(), Header::bytes(length));
                    prop_assert_eq!(Some(buffer), queue.pop());
                }
                (Step::Borrow, Some((position, ..=SLOT_BYTES))) => {
                    leases.push((rx.try_borrow().unwrap(), position, queue.messages.pop_front().unwrap().1));
                }
                (Step::Borrow | Step::RecvInto, None) => prop_assert!(matches!(rx.try_borrow(), Err(Error::Empty))),
                (Step::Borrow, Some(_)) => prop_assert!(rx.try_borrow().is_err()),
                (Step::Release(index), _) if !leases.is_empty() => {
                    let (lease, position, payload) = leases.swap_remove(index % leases.len());
                    prop_assert_eq!(&*lease, &payload[..]);
                    queue.taken.remove(&position);
                }
                (Step::Release(_), _) => {}
                (Step::Skip, _) => {
                    let stale = queue.messages.len().saturating_sub(1);
                    prop_assert_eq!(rx.skip_to_newest().unwrap(), stale as u64);
                    (0..stale).for_each(|_| drop(queue.pop()));
                }
            }
        }
    }
}
