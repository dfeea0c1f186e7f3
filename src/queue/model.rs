//! loom runs the list, with nodes that are reused as soon as the head has passed them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU64;

use super::list::{Front, List, Node, Word, link};
use crate::Result;

const SALT: u64 = 0x5a17_5a17_5a17_5a17;
const NODES: usize = 4;

struct Model {
    ends: [AtomicU64; 2],
    nodes: [Node<AtomicU64>; NODES],
    /// Relaxed atomics, since a getter may read one that is being overwritten.
    payloads: [AtomicU64; NODES],
}

impl List for Model {
    type Word = AtomicU64;

    fn head(&self) -> &AtomicU64 {
        &self.ends[0]
    }

    fn tail(&self) -> &AtomicU64 {
        &self.ends[1]
    }

    fn salt(&self) -> u64 {
        SALT
    }

    fn node(&self, address: u32) -> Result<&Node<AtomicU64>> {
        Ok(&self.nodes[address as usize])
    }
}

impl Model {
    fn new() -> Arc<Self> {
        let node = |_| Node { next: AtomicU64::new(link(0, 0) ^ SALT), position: AtomicU64::new(0) };
        Arc::new(Self { ends: Default::default(), nodes: std::array::from_fn(node), payloads: Default::default() })
    }

    fn put(&self, address: u32, value: u64, most: Option<u64>) -> bool {
        self.payloads[address as usize].store(value, Relaxed);
        self.append(address, most, |_| {}).unwrap()
    }

    /// Leaves what a putter leaves that dies between its two compare-and-swaps, in a list that was empty.
    fn put_and_die(&self, address: u32, value: u64) {
        self.put(address, value, None);
        self.tail().set(link(0, 0));
    }

    fn get_with(&self, take: impl Fn(&Self, Front) -> bool) -> Option<u64> {
        loop {
            let front = self.front().unwrap()?;
            let value = self.payloads[front.address() as usize].load(Relaxed);
            if take(self, front) {
                return Some(value);
            }
        }
    }

    fn get(&self) -> Option<u64> {
        self.get_with(Self::take)
    }

    fn rest(&self) -> Vec<u64> {
        std::iter::from_fn(|| self.get()).collect()
    }
}

fn explore(race: impl Fn(Arc<Model>) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(move || race(Model::new()));
}

fn beside<T: Send + 'static>(
    model: &Arc<Model>,
    work: impl FnOnce(&Model) -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    let model = model.clone();
    loom::thread::spawn(move || work(&model))
}

fn sorted(values: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let mut values = Vec::from_iter(values);
    values.sort();
    values
}

#[test]
fn two_putters_never_pass_the_limit_and_keep_their_own_order() {
    explore(|model| {
        let other = beside(&model, |model| [model.put(1, 10, Some(2)), model.put(2, 11, Some(2))]);
        let is_in = model.put(3, 20, Some(2));
        let [first, second] = other.join().unwrap();
        let got = model.rest();
        assert_eq!(got.len(), 2);
        assert_eq!([10, 11, 20].map(|value| got.contains(&value)), [first, second, is_in]);
        assert_ne!(got, [11, 10]);
    });
}

#[test]
fn a_putter_that_dies_with_the_tail_behind_holds_up_nobody() {
    explore(|model| {
        model.put_and_die(1, 10);
        let putter = beside(&model, |model| model.put(2, 20, None));
        assert_eq!(model.get(), Some(10));
        // The first node is free now.
        assert!(model.put(0, 30, None) && putter.join().unwrap());
        assert_eq!(sorted(model.rest()), [20, 30]);
    });
}

fn race_of_getters(take: fn(&Model, Front) -> bool) {
    explore(move |model| {
        assert!(model.put(1, 10, None) && model.put(2, 20, None));
        let getter = beside(&model, move |model| model.get_with(take));
        let mut got = Vec::from_iter([model.get(), model.get()].into_iter().flatten());
        for (address, value) in [(0, 30), (1, 40)] {
            if u64::from(address) < model.taken().unwrap() {
                assert!(model.put(address, value, None));
            } else {
                got.push(value);
            }
        }
        got.extend(getter.join().unwrap());
        assert_eq!(sorted(got.into_iter().chain(model.rest())), [10, 20, 30, 40]);
    });
}

#[test]
fn each_item_goes_to_one_getter_while_its_node_is_reused() {
    race_of_getters(Model::take);
}

#[test]
#[should_panic = "assertion `left == right` failed"]
fn a_getter_that_ignores_a_lost_race_is_caught() {
    race_of_getters(|model, front| model.take(front) | true);
}
