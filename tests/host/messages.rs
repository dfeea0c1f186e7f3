use warpring::{Consumer, DType, Header, Producer, RingSpec};

use crate::common::conformance::{self, Pairing};
use crate::common::*;
use crate::fails;

#[test]
fn cpu_ends_conform() {
    conformance::run(&[Pairing { spec: small(), producer: Drive::Cpu, consumer: Drive::Cpu }], || None);
}

#[test]
fn either_end_may_create_and_the_opener_waits_for_it() {
    let scene = Scene::new();
    let producer = scene.role(|_| {
        say("opening");
        let mut tx = Producer::open(&scene.name("r"), LONG).unwrap();
        (0..20_000).for_each(|number| tx.send(&filled(number % 1500, number as u64), LONG).unwrap());
    });
    let mut producer = producer.start("");
    producer.hear();
    let mut rx = Consumer::create(&scene.name("r"), small()).unwrap();
    (0..20_000).for_each(|number| assert_eq!(*rx.recv(LONG).unwrap(), filled(number % 1500, number as u64)));
    fails!(rx.recv(LONG), Closed);
    producer.finish();
}

#[test]
fn a_header_carries_its_tag_dtype_and_shape() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), small());
    let shapes: [&[usize]; 5] = [&[], &[0, 3], &[5], &[2, 3, 7], &[1; 16]];
    for (tag, shape) in shapes.into_iter().enumerate() {
        let header = Header::tensor(DType::BF16, shape).unwrap().with_tag(tag as u64);
        tx.send_with(&header, &[&filled(header.len(), 1)], LONG).unwrap();
        assert_eq!(rx.peek(LONG).unwrap(), header);
        let message = rx.recv(LONG).unwrap();
        let found = message.header();
        assert_eq!((found.dtype(), found.shape(), found.tag()), (Some(DType::BF16), Some(shape), Some(tag as u64)));
        assert_eq!(*message, filled(2 * shape.iter().product::<usize>(), 1));
    }
}

#[test]
fn a_mismatch_describes_both_sides_and_leaves_the_message() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), small());
    let sent = Header::tensor(DType::F32, &[2, 3]).unwrap();
    tx.send_with(&sent, &[&filled(24, 1)], LONG).unwrap();
    let mut buffer = [0xee; 32];
    fails!(rx.recv_into(&mut buffer[..16], LONG), Mismatch, "expected 16 bytes", "f32[2, 3] (24 bytes)");
    fails!(rx.recv_into(&mut buffer, LONG), Mismatch, "expected 32 bytes");
    for wrong in
        [Header::tensor(DType::I32, &[2, 3]).unwrap(), Header::tensor(DType::F32, &[3, 2]).unwrap(), sent.with_tag(0)]
    {
        fails!(rx.recv_with(&wrong, &mut [&mut buffer[..24]], LONG), Mismatch, wrong, sent);
    }
    assert_eq!(buffer, [0xee; 32]);
    rx.recv_with(&Header::elements(DType::F32, 6).unwrap(), &mut [&mut buffer[..24]], LONG).unwrap();
    assert_eq!(buffer[..24], filled(24, 1));
}

#[test]
fn gathering_and_scattering_cut_anywhere_and_touch_no_guard_byte() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), small());
    for (length, skew) in
        [0, 1, 15, 255, 257, 900].into_iter().flat_map(|length| (0..17).map(move |skew| (length, skew)))
    {
        let sent = filled(length, skew as u64);
        let (front, back) = sent.split_at(length / 3);
        tx.send_with(&Header::bytes(length), &[front, &[], back], LONG).unwrap();
        let mut buffer = vec![0xee; length + 40];
        let (front, back) = buffer[skew..skew + length].split_at_mut(length / 2);
        rx.recv_with(&Header::bytes(length), &mut [front, back, &mut []], LONG).unwrap();
        assert_eq!(buffer, [vec![0xee; skew], sent, vec![0xee; 40 - skew]].concat());
    }
}

#[test]
fn a_reservation_sends_nothing_until_it_is_published() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), small());
    tx.reserve(5, LONG).unwrap().copy_from_slice(b"never");
    fails!(rx.try_recv(), Empty);
    let mut slot = tx.try_reserve(Header::bytes(5).with_tag(3)).unwrap();
    slot.copy_from_slice(b"hello");
    slot.publish().unwrap();
    let lease = rx.borrow(LONG).unwrap();
    assert_eq!((&*lease, lease.header().tag()), (&b"hello"[..], Some(3)));
}

#[test]
fn in_place_calls_refuse_more_than_a_slot_and_lose_nothing() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), small());
    fails!(tx.reserve(257, LONG), Invalid, "257 bytes", "256");
    tx.send(&filled(257, 1), LONG).unwrap();
    fails!(rx.borrow(LONG), Invalid, "`recv`");
    assert_eq!(*rx.recv(LONG).unwrap(), filled(257, 1));
}

#[test]
fn a_stall_names_the_held_slots_while_copies_hold_none() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), small());
    let kept: Vec<_> =
        (0..10).map(|number| tx.send(&filled(99, number), LONG).and_then(|()| rx.recv(LONG)).unwrap()).collect();
    assert!(kept.iter().zip(0..).all(|(message, number)| is_filled(message, number)));
    let mut leases: Vec<_> =
        (0..4).map(|number| tx.send(&[number], LONG).and_then(|()| rx.borrow(LONG)).unwrap()).collect();
    fails!(tx.send(b"x", SHORT), TimedOut, "message 14", "full", "holds 4 of the 4 slots");
    fails!(rx.recv(SHORT), TimedOut, "this end holds 4");
    // The producer needs the oldest slot, whatever else is free.
    leases.truncate(1);
    fails!(tx.try_send(b"x"), Full);
    assert_eq!(*leases[0], [0]);
    std::thread::spawn(move || drop(leases)).join().unwrap();
    tx.try_send(b"x").unwrap();
}

#[test]
fn a_lease_outlives_both_ends() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), small());
    tx.send(&filled(200, 1), LONG).unwrap();
    let lease = rx.borrow(LONG).unwrap();
    std::thread::spawn(move || drop((tx, rx))).join().unwrap();
    assert!(is_filled(&lease, 1));
}

#[test]
fn a_batch_takes_what_fits_and_what_is_there() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), small());
    let payloads = [filled(8, 0), filled(300, 1), filled(0, 2), filled(20, 3)];
    assert_eq!(tx.send_batch(&payloads, LONG).unwrap(), 3);
    fails!(tx.send_batch(&payloads[3..], SHORT), TimedOut);
    let mut received = Vec::new();
    assert_eq!(rx.recv_batch(2, LONG, |_, payload| received.push(payload.to_vec())).unwrap(), 2);
    assert_eq!(rx.recv_batch(9, LONG, |_, payload| received.push(payload.to_vec())).unwrap(), 1);
    assert_eq!(received, payloads[..3]);
}

#[test]
fn the_newest_message_is_received_and_the_skipped_are_counted() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), small().slots(8));
    [8, 600, 0, 300].into_iter().zip(0..).for_each(|(length, seed)| tx.send(&filled(length, seed), LONG).unwrap());
    let (message, skipped) = rx.recv_newest(LONG).unwrap();
    assert_eq!((&*message, skipped), (&filled(300, 3)[..], 3));
    fails!(rx.recv_newest(SHORT), TimedOut, "message 4");
    tx.flush(LONG).unwrap();
}

#[test]
fn a_close_waits_for_a_late_consumer_and_reports_what_would_be_lost() {
    let scene = Scene::new();
    let sender = || {
        let mut tx = Producer::create(&scene.name("r"), small()).unwrap();
        tx.send(b"early", LONG).unwrap();
        tx
    };
    fails!(sender().close(SHORT), TimedOut, "waiting for a consumer");
    let tx = sender();
    drop(Consumer::open(&scene.name("r"), LONG).unwrap());
    fails!(tx.close(LONG), Closed, "consumer");
    let tx = sender();
    let closing = std::thread::spawn(move || tx.close(LONG));
    std::thread::sleep(SHORT);
    let mut rx = Consumer::open(&scene.name("r"), LONG).unwrap();
    closing.join().unwrap().unwrap();
    assert_eq!(*rx.recv(LONG).unwrap(), *b"early");
    fails!(rx.try_recv(), Closed);
}

#[test]
#[ignore = "needs 5 GiB of memory"]
fn a_message_over_4_gib_arrives_whole() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), RingSpec::new().slots(4).slot_bytes(1 << 20));
    // One odd-sized block many times over, so that a wrapped offset shows without 4 GiB of source.
    let block = filled((1 << 22) + 1, 5);
    let header = Header::bytes(1025 * block.len());
    std::thread::scope(|scope| {
        scope.spawn(|| tx.send_with(&header, &vec![&block[..]; 1025], LONG).unwrap());
        let message = rx.recv(LONG).unwrap();
        assert!(message.len() > 1 << 32 && message.len() == header.len());
        assert!(message.chunks(block.len()).all(|chunk| chunk == block));
    });
}

#[test]
fn impossible_headers_and_buffers_are_refused() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), small());
    fails!(Header::tensor(DType::U8, &[1; 17]), Limit, "dimensions", "16");
    fails!(Header::tensor(DType::F64, &[usize::MAX, 3]), Limit, "message length");
    fails!(tx.send_with(&Header::bytes(9), &[&[0; 8]], LONG), Invalid, "9 bytes", "8 bytes");
    fails!(rx.recv_with(&Header::bytes(9), &mut [&mut [0; 8]], LONG), Invalid, "9 bytes", "8 bytes");
    fails!(tx.try_send(&[0; 2000]), Invalid, "larger than the ring");
    fails!(tx.wait_for_consumers(2, LONG), Invalid, "broadcast");
}
