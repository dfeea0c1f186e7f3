//! What must hold for every pairing of drivers on every kind of memory. The consumer is a second process.

use warpring::internals::starting_at;
use warpring::{Consumer, Producer, RingSpec};

use super::*;
use crate::fails;

#[derive(Debug, Clone, Copy)]
pub struct Pairing {
    pub spec: RingSpec,
    pub producer: Drive,
    pub consumer: Drive,
}

type Sender = fn(AnyProducer);
type Receiver = fn(AnyConsumer);

/// Packets, exact slots, several slots, and more than the 4 slots of 256 bytes.
const LENGTHS: [usize; 14] = [8, 0, 1, 16, 9, 17, 256, 12, 257, 1024, 8, 5001, 3, 15];

fn send_lengths(mut tx: AnyProducer) {
    for (number, length) in LENGTHS.into_iter().enumerate() {
        tx.send(&filled(length, number as u64), u64::from(number > 11)).unwrap();
    }
    tx.close(LONG).unwrap();
}

fn recv_lengths(mut rx: AnyConsumer) {
    for (number, length) in LENGTHS.into_iter().enumerate() {
        assert!(is_filled(&rx.recv(length).unwrap(), number as u64), "message {number}");
    }
    // Several slots, so that a grid's later teams see the close too.
    fails!(rx.recv(900), Closed, "producer");
    fails!(rx.recv(8), Closed);
}

fn send_and_give_up(mut tx: AnyProducer) {
    tx.send(&filled(300, 1), 0).unwrap();
    match tx.end {
        tx @ (Driven::Cpu(_) | Driven::Stream(_)) => tx.abort(),
        // Dropping during a panic is the only way for a kernel end.
        tx => {
            _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(move || {
                let _tx = tx;
                std::panic::resume_unwind(Box::new(()))
            }))
        }
    }
}

fn recv_until_given_up(mut rx: AnyConsumer) {
    assert!(is_filled(&rx.recv(300).unwrap(), 1));
    fails!(rx.recv(300), PeerDied, "gave up");
}

fn send_600(mut tx: AnyProducer) {
    tx.send(&filled(600, 1), 7).unwrap();
    _ = tx.close(LONG);
}

fn recv_shorter(mut rx: AnyConsumer) {
    fails!(rx.recv(8), Mismatch, "expected 8 bytes", "600 bytes with tag 7");
}

fn recv_longer(mut rx: AnyConsumer) {
    fails!(rx.recv(3000), Mismatch, "expected 3000 bytes", "600 bytes with tag 7");
}

fn send_until_closed(mut tx: AnyProducer) {
    fails!((0..100).try_for_each(|_| tx.send(&filled(200, 2), 0)), Closed, "consumer");
}

fn recv_one(mut rx: AnyConsumer) {
    assert!(is_filled(&rx.recv(200).unwrap(), 2));
}

const BEHAVIOURS: [(&str, u64, Sender, Receiver); 7] = [
    ("every length arrives, and then the close", 0, send_lengths, recv_lengths),
    ("counters pass 2^31", (1 << 31) - 7, send_lengths, recv_lengths),
    ("counters pass 2^32", (1 << 32) - 7, send_lengths, recv_lengths),
    ("giving up is no close", 0, send_and_give_up, recv_until_given_up),
    ("a shorter buffer is a mismatch", 0, send_600, recv_shorter),
    ("a longer buffer is a mismatch", 0, send_600, recv_longer),
    ("a producer hears that its consumer has left", 0, send_until_closed, recv_one),
];

pub fn run(pairings: &[Pairing], tools: impl Fn() -> Option<Toolbox>) {
    let scene = Scene::lasting(LONG * 10);
    let cases = || pairings.iter().flat_map(|pairing| BEHAVIOURS.map(|behaviour| (pairing, behaviour))).enumerate();
    let consumer = scene.role(|_| {
        let tools = tools();
        for (number, (pairing, (what, _, _, receive))) in cases() {
            let rx = Consumer::open(&scene.name(&number.to_string()), LONG).unwrap();
            let rx = AnyConsumer::new(rx, pairing.consumer, tools.as_ref(), LONG).unwrap();
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| receive(rx)));
            assert!(outcome.is_ok(), "{what}: {pairing:?}");
            say("done");
        }
        machine::assert_only_own_gpu_is_open();
    });
    let (mut consumer, tools) = (consumer.start(""), tools());
    for (number, (pairing, (_, start, send, _))) in cases() {
        let mut tx = Producer::create(&scene.name(&number.to_string()), starting_at(pairing.spec, start)).unwrap();
        // A quick consumer may have failed and left already.
        _ = tx.wait_for_consumers(1, LONG);
        send(AnyProducer::new(tx, pairing.producer, tools.as_ref(), LONG).unwrap());
        consumer.hear();
    }
    consumer.finish();
}
