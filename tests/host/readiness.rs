//! Descriptors for event loops.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use warpring::{Channel, Consumer, Listener, Producer, Queue, Readiness, RingSpec};

use crate::common::*;
use crate::fails;

fn is_readable(readiness: &Readiness, millis: u16) -> bool {
    poll(&mut [PollFd::new(readiness.as_fd(), PollFlags::POLLIN)], millis) == Ok(1)
}

/// A wake-up that is lost fails it.
fn until(readiness: &Readiness, mut is_ready: impl FnMut() -> warpring::Result<bool>) {
    while !is_ready().unwrap() {
        assert!(is_readable(readiness, 20_000));
    }
}

#[test]
fn no_wake_up_is_lost_between_two_processes() {
    let payload = |number: usize| vec![number as u8; [3, 100, 700, 1024][number % 4]];
    let scene = Scene::new();
    let producer = scene.role(|_| {
        let mut tx = Producer::open(&scene.name("r"), LONG).unwrap();
        let readiness = tx.readiness().unwrap();
        for payload in (0..50_000).map(payload) {
            until(&readiness, || tx.has_room(payload.len()));
            tx.try_send(&payload).unwrap();
        }
    });
    let mut rx = Consumer::create(&scene.name("r"), RingSpec::new().slots(4).slot_bytes(256)).unwrap();
    let (readiness, peer) = (rx.readiness().unwrap(), producer.start(""));
    for payload in (0..50_000).map(payload) {
        until(&readiness, || rx.is_ready());
        assert_eq!(*rx.try_recv().unwrap(), payload);
    }
    peer.finish();
    fails!(rx.is_ready(), Closed);
}

#[test]
fn a_descriptor_is_quiet_until_a_death_or_a_drop() {
    let scene = Scene::new();
    let producer = scene.role(|_| {
        let _tx = Producer::open(&scene.name("r"), LONG).unwrap();
        say("open");
        pause();
    });
    let mut rx = Consumer::create(&scene.name("r"), small()).unwrap();
    let (readiness, mut peer) = (rx.readiness().unwrap(), producer.start(""));
    peer.hear();
    assert!(is_readable(&readiness, 0) && !rx.is_ready().unwrap() && !is_readable(&readiness, 50));
    peer.kill();
    assert!(is_readable(&readiness, 20_000));
    fails!(rx.is_ready(), PeerDied);

    let mut rx = Consumer::create(&scene.name("alone"), small()).unwrap();
    let readiness = rx.readiness().unwrap();
    assert!(!rx.is_ready().unwrap());
    drop(rx);
    assert!(is_readable(&readiness, 0));
}

#[test]
fn a_gathered_message_keeps_its_place_ahead_of_a_packet() {
    let scene = Scene::new();
    let (mut tx, mut rx) = ends(&scene.name("r"), RingSpec::new().slots(2).slot_bytes(64));
    let (readiness, large) = (rx.readiness().unwrap(), Vec::from_iter((0..10_000).map(|at| at as u8)));
    std::thread::scope(|threads| {
        threads.spawn(|| tx.send(&large, LONG).and_then(|()| tx.send(b"packet", LONG)).unwrap());
        until(&readiness, || rx.is_ready());
    });
    fails!(rx.recv_into(&mut [0; 6], LONG), Mismatch);
    assert_eq!(*rx.try_borrow().unwrap(), large);
    assert_eq!(&*rx.try_recv().unwrap(), b"packet");
}

#[test]
fn a_listener_wakes_for_a_client_and_for_a_message_that_was_gathered() {
    let (scene, spec) = (Scene::new(), RingSpec::new().slots(2).slot_bytes(64));
    let (name, mut listener) = (scene.name("l"), Listener::bind(&scene.name("l"), spec).unwrap());
    let readiness = listener.readiness().unwrap();
    assert!(!listener.is_ready().unwrap() && !is_readable(&readiness, 20));
    let client = std::thread::spawn(move || {
        let mut channel = Channel::open(&name, spec, LONG).unwrap();
        channel.send(&[7; 1000], LONG).map(|()| channel).unwrap()
    });
    until(&readiness, || listener.is_ready());
    let Ok(warpring::Event::Joined(id, mut channel)) = listener.wait(Duration::ZERO) else { panic!() };
    until(&channel.consumer().readiness().unwrap(), || channel.consumer().is_ready());
    let _client = client.join().unwrap();
    assert!(matches!(listener.wait(Duration::ZERO), Ok(warpring::Event::Ready(ready)) if ready == id));
    assert_eq!(*channel.recv(Duration::ZERO).unwrap(), [7; 1000]);
    fails!(listener.wait(Duration::ZERO), TimedOut);
}

#[test]
fn more_queues_than_one_system_call_can_wait_for_all_wake() {
    let _scene = Scene::new();
    let queues = Vec::from_iter((0..140).map(|_| Queue::unbounded().unwrap()));
    let descriptors = Vec::from_iter(queues.iter().map(|queue| queue.readiness().unwrap()));
    assert!(queues.iter().all(|queue| !queue.is_ready().unwrap()));
    for (queue, readiness) in queues.iter().zip(&descriptors).rev() {
        assert!(!is_readable(readiness, 0));
        queue.put(b"item", LONG).unwrap();
        assert!(is_readable(readiness, 20_000) && queue.is_ready().unwrap());
    }
}
