//! The queue from Rust. python/tests/test_queue_faults.py has the long run of kills and stops.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use warpring::{DType, Header, Queue, Value};

use crate::common::*;
use crate::fails;

/// A role's way to the test's queue.
fn open(path: &str) -> Queue {
    Queue::open(File::options().read(true).write(true).open(path).unwrap().into()).unwrap()
}

fn path_of(queue: &Queue) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), queue.as_fd().as_raw_fd())
}

fn item(number: u64) -> Vec<u8> {
    [&number.to_ne_bytes()[..], &filled([0, 100, 5000, 200_000][number as usize % 4], number)].concat()
}

fn number_of(bytes: &[u8]) -> u64 {
    let number = u64::from_ne_bytes(*bytes.first_chunk().unwrap());
    assert!(bytes == item(number), "item {number} is torn");
    number
}

#[test]
fn each_item_of_many_processes_goes_to_one_of_many_threads() {
    const EACH: u64 = 600;
    let scene = Scene::new();
    let putter = scene.role(|argument| {
        let (first, path) = argument.split_once(' ').unwrap();
        let (first, queue) = (first.parse().unwrap(), open(path));
        (first..first + EACH).for_each(|number| queue.put(&item(number), LONG).unwrap());
    });
    let queue = Queue::bounded(5).unwrap();
    let putters = [0, 1, 2].map(|index| putter.start(format!("{} {}", index * EACH, path_of(&queue))));
    let get_some = || Vec::from_iter((0..EACH).map(|_| number_of(&queue.get(LONG).unwrap())));
    let mut got =
        std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(get_some)).map(|it| it.join().unwrap())).concat();
    putters.into_iter().for_each(Peer::finish);
    got.sort();
    assert_eq!(got, Vec::from_iter(0..3 * EACH));
    assert!(queue.is_empty().unwrap());
}

#[test]
fn a_killed_putter_s_items_stay_whole_and_in_order() {
    let scene = Scene::new();
    let putter = scene.role(|path| {
        let queue = open(path);
        (0..u64::MAX).for_each(|number| queue.put(&item(number), LONG).unwrap())
    });
    let queue = Queue::bounded(50).unwrap();
    let putter = putter.start(path_of(&queue));
    assert!((0..100).all(|number| number_of(&queue.get(LONG).unwrap()) == number));
    putter.kill();
    let left = queue.len().unwrap() as u64;
    assert!((100..100 + left).all(|number| number_of(&queue.get(Duration::ZERO).unwrap()) == number));
    fails!(queue.get(SHORT), TimedOut, "waiting for an item");
}

#[test]
fn a_value_keeps_its_arrays_and_a_plain_get_leaves_it() {
    let (queue, large) = (Queue::bounded(1).unwrap(), filled(1 << 20, 3));
    let value = Value::Map(vec![(Value::Text("pair".into()), Value::List(vec![Value::Array(1), Value::Array(0)]))]);
    let header = Header::tensor(DType::F32, &[4, 1 << 16]).unwrap();
    queue.put_value(&value, &[(header, &large), (Header::bytes(2), b"hi")], LONG).unwrap();
    fails!(queue.put(b"no room", SHORT), TimedOut, "waiting for room");
    fails!(queue.get(LONG), Invalid, "get_value");
    let (got, arrays) = queue.get_value(LONG).unwrap();
    assert_eq!((got, arrays[0].header(), &*arrays[1]), (value, &header, &b"hi"[..]));
    assert!(*arrays[0] == *large);
}

#[test]
fn what_is_no_queue_is_refused() {
    fails!(Queue::bounded(0), Invalid, "at least one");
    let file = tempfile::tempfile().unwrap();
    file.set_len(64 << 20).unwrap();
    fails!(Queue::open(file.into()), Invalid, "not a queue's");
    fails!(Queue::open(std::io::pipe().unwrap().0.into()), Invalid, "not a queue's");
}
