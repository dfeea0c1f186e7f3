use warpring::{Consumer, Producer};

use crate::common::*;
use crate::fails;

#[test]
fn every_consumer_gets_every_message_and_the_sixty_fifth_is_refused() {
    let scene = Scene::new();
    let mut tx = Producer::create(&scene.name("b"), small().broadcast()).unwrap();
    fails!(tx.wait_for_consumers(1, SHORT), TimedOut, "1 consumers, with 0 attached");
    let mut consumers: Vec<_> = (0..64).map(|_| Consumer::open(&scene.name("b"), LONG).unwrap()).collect();
    fails!(Consumer::open(&scene.name("b"), LONG), Limit, "consumers", "64");
    tx.wait_for_consumers(64, LONG).unwrap();
    for number in 0..20 {
        tx.send(&filled(number * 40, number as u64), LONG).unwrap();
        consumers.iter_mut().for_each(|rx| assert_eq!(*rx.recv(LONG).unwrap(), filled(number * 40, number as u64)));
    }
    consumers.truncate(60);
    assert_eq!(tx.consumers(), 60);
    consumers.push(Consumer::open(&scene.name("b"), LONG).unwrap());
    tx.send(b"last", LONG).unwrap();
    tx.close(LONG).unwrap();
    for mut rx in consumers {
        assert_eq!(*rx.recv(LONG).unwrap(), *b"last");
        fails!(rx.recv(LONG), Closed);
    }
}

#[test]
fn with_no_consumer_the_producer_never_waits() {
    let scene = Scene::new();
    let mut tx = Producer::create(&scene.name("b"), small().broadcast()).unwrap();
    (0..100).for_each(|_| tx.send(&[0; 2000], std::time::Duration::ZERO).unwrap());
    fails!(Consumer::open(&scene.name("b"), LONG).unwrap().try_recv(), Empty);
}

#[test]
fn a_late_consumer_starts_at_a_message_boundary() {
    let scene = Scene::new();
    let name = scene.name("b");
    let (mut tx, mut early) = ends(&name, small().broadcast());
    std::thread::scope(|scope| {
        scope.spawn(|| [5000, 300].map(|length| tx.send(&filled(length, length as u64), LONG).unwrap()));
        // The producer is now stuck inside the long message.
        assert_eq!(early.peek(LONG).unwrap().len(), 5000);
        let late = scope.spawn(|| Consumer::open(&name, LONG).unwrap().recv(LONG).unwrap());
        eventually("the late consumer has its seat", || crate::cli::json(&["inspect", &name])["peers"][2].is_object());
        assert_eq!(*early.recv(LONG).unwrap(), filled(5000, 5000));
        assert_eq!(*late.join().unwrap(), filled(300, 300));
    });
}

#[test]
fn a_stalled_consumer_is_named_and_a_dead_one_stops_gating() {
    let scene = Scene::new();
    let idler = scene.role(|_| {
        let _rx = Consumer::open(&scene.name("b"), LONG).unwrap();
        pause();
    });
    let (mut tx, mut rx) = ends(&scene.name("b"), small().broadcast());
    let idler = idler.start("");
    tx.wait_for_consumers(2, LONG).unwrap();
    (0..4).for_each(|number| assert_eq!(*tx.send(&[number], LONG).and_then(|()| rx.recv(LONG)).unwrap(), [number]));
    let error = tx.send(&[4], SHORT).unwrap_err().to_string();
    assert!(error.contains(&format!("seat 1 (pid {})", idler.pid())) && !error.contains("seat 0"), "{error}");
    idler.kill();
    (4..20).for_each(|number| assert_eq!(*tx.send(&[number], LONG).and_then(|()| rx.recv(LONG)).unwrap(), [number]));
    assert_eq!(tx.consumers(), 1);
}

#[test]
fn a_lease_keeps_its_seat_gating_after_the_consumer_is_dropped() {
    let (mut tx, mut rx) = ends(&Scene::new().name("b"), small().slots(1).broadcast());
    tx.send(&filled(200, 1), LONG).unwrap();
    let lease = rx.borrow(LONG).unwrap();
    drop(rx);
    fails!(tx.send(&filled(200, 2), SHORT), TimedOut, "holds 1");
    assert!(is_filled(&lease, 1));
    drop(lease);
    (0..5).for_each(|_| tx.send(b"free", LONG).unwrap());
}
