//! Rings between processes.

use std::time::Duration;

use warpring::{Channel, Event, Handles, Listener};

use super::common::conformance::{self, Pairing};
use super::*;

fn every_pairing(spec: RingSpec) {
    let pairings = Drive::ALL.map(|producer| Drive::ALL.map(|consumer| Pairing { spec, producer, consumer }));
    conformance::run(pairings.as_flattened(), || Some(tools()));
}

#[test]
#[ignore = "needs a GPU"]
fn every_pairing_conforms_on_a_host_ring() {
    every_pairing(small());
}

#[test]
#[ignore = "needs a GPU"]
fn every_pairing_conforms_over_vmm() {
    every_pairing(on_gpu());
}

#[test]
#[ignore = "needs a GPU"]
fn every_pairing_conforms_over_legacy_ipc() {
    every_pairing(on_gpu().handles(Handles::Ipc));
}

#[test]
#[ignore = "needs a GPU"]
fn the_two_gpu_path_and_its_proof_work_when_forced_on_one_card() {
    let pairing = |handles| Pairing { spec: on_gpu().handles(handles), producer: Drive::Spin, consumer: Drive::Kernel };
    conformance::run(&[Handles::Vmm, Handles::Ipc].map(pairing), || {
        (warpring::internals::force_peer_path(true), Some(tools())).1
    });
    warpring::internals::force_peer_path(false);
}

#[test]
#[ignore = "needs a GPU"]
fn a_stream_end_parks_only_if_it_takes_turns_with_its_peer() {
    let (scene, has_watchdog) = (Scene::new(), machine::has_quirk("watchdog"));
    let peer = scene.role(|_| {
        let tools = tools();
        warnings::keep();
        let mut rx = Consumer::open(&scene.name("r"), LONG).unwrap().for_streams(&tools.gpu).unwrap();
        rx.recv_into(&tools.stream, &mut tools.alloc(99).unwrap()).unwrap();
        rx.synchronize().unwrap();
        warnings::expect((!tools.gpu.is_under_mps()).then_some("take turns on one GPU"));
    });
    let tools = tools();
    let shared = if tools.gpu.is_under_mps() && !has_watchdog { Wait::Spin } else { Wait::Park };
    let mut tx = Producer::create(&scene.name("r"), on_gpu()).unwrap().for_streams(&tools.gpu).unwrap();
    tx.send(&tools.stream, &upload(&tools, 99, 1)).unwrap();
    peer.start_at(0, "").finish();
    assert_eq!(tx.wait_mode().0, shared);

    // It parks while its peer is unknown, then finds it in this process and spins; nothing is lost between.
    let mut rx = Consumer::create(&scene.name("own"), on_gpu()).unwrap().for_streams(&tools.gpu).unwrap();
    let (other, sent) = (tools.stream.context().new_stream().unwrap(), upload(&tools, 99, 2));
    let mut received = [0; 3].map(|_| other.alloc_zeros::<u8>(99).unwrap());
    assert_eq!(rx.wait_mode().0, shared);
    rx.set_post_ahead(true);
    rx.recv_into(&other, &mut received[0]).unwrap();
    let mut tx = Producer::open(&scene.name("own"), LONG).unwrap().for_streams(&tools.gpu).unwrap();
    received[1..].iter_mut().for_each(|buffer| rx.recv_into(&other, buffer).unwrap());
    (0..3).for_each(|_| tx.send(&tools.stream, &sent).unwrap());
    rx.synchronize().unwrap();
    assert!(received.iter().all(|buffer| is_filled(&download(&tools, buffer), 2)));
    assert_eq!([tx.wait_mode().0, rx.wait_mode().0], [if has_watchdog { Wait::Park } else { Wait::Spin }; 2]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_replays_ten_laps_with_fresh_data_beside_eager_calls_and_a_slow_peer() {
    const LENGTHS: [usize; 3] = [8, 600, 3000];
    let scene = Scene::new();
    let echo = scene.role(|_| {
        for _ in [Wait::Spin, Wait::Park] {
            let mut channel = Channel::open(&scene.name("c"), on_gpu(), LONG).unwrap();
            while let Ok(message) = channel.recv(LONG) {
                std::thread::sleep(Duration::from_millis(1));
                channel.send(&message, LONG).unwrap();
            }
        }
    });
    let (echo, tools) = (echo.start(""), tools());
    let (sent, mut back) = (tools.alloc(3000).unwrap(), tools.alloc(3000).unwrap());
    for wait in [Wait::Spin, Wait::Park] {
        let (tx, rx) = Channel::create(&scene.name("c"), on_gpu(), LONG).unwrap().split();
        let (mut tx, mut rx) = (streaming(tx, &tools, wait), receiving(rx, &tools, wait));
        // SAFETY: the toolbox and the buffers outlive the ends, and the graph runs on that stream.
        let (stream, buffers) =
            unsafe { (tools.raw_stream(), LENGTHS.map(|bytes| (tools.raw(&sent, bytes), tools.raw(&back, bytes)))) };
        let graph = tools.capture(|| {
            fails!(tx.reserve(&stream, 8), Invalid, "cannot be captured");
            fails!(rx.borrow(&stream, 8), Invalid, "cannot be captured");
            fails!(rx.peek(&stream, SHORT), Invalid, "cannot be captured");
            fails!(tx.send(&tools.stream, &buffers[0].0), Invalid, "RawStream");
            Ok(buffers.into_iter().try_for_each(|(out, mut back)| {
                tx.send(&stream, &out).and_then(|()| rx.recv_into(&stream, &mut back))
            })?)
        });
        let graph = graph.unwrap();
        for seed in 0..10 {
            // SAFETY: the buffer has that length.
            unsafe { tools.fill(tools.address(&sent), 3000, seed) }.unwrap();
            graph.launch().unwrap();
            assert!(is_filled(&download(&tools, &back), seed), "replay {seed}");
            let slot = tx.reserve(&stream, 200).unwrap();
            // SAFETY: the slot has that length.
            unsafe { tools.fill(slot.address(), 200, seed + 100) }.unwrap();
            slot.publish().unwrap();
            assert_eq!(rx.peek(&stream, LONG).unwrap().len(), 200);
            rx.recv_into(&tools.stream, &mut back.slice_mut(..200)).unwrap();
            assert!(is_filled(&download(&tools, &back)[..200], seed + 100), "eager {seed}");
        }
        rx.synchronize().unwrap();
        tx.close(LONG).unwrap();
    }
    echo.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn a_broadcast_reaches_every_driver_and_a_late_joiner() {
    let scene = Scene::new();
    let length = |number: u64| [8, 700, 5000][number as usize % 3];
    let consumer = scene.role(|drive| {
        let (tools, drive) = (tools(), Drive::ALL[drive.parse::<usize>().unwrap()]);
        for (ring, _) in Drive::ALL.iter().enumerate() {
            pause();
            let mut rx = AnyConsumer::new(
                Consumer::open(&scene.name(&ring.to_string()), LONG).unwrap(),
                drive,
                Some(&tools),
                LONG,
            )
            .unwrap();
            (if drive == Drive::Park { 6 } else { 0 }..12)
                .for_each(|number| assert!(is_filled(&rx.recv(length(number)).unwrap(), number)));
            fails!(rx.recv(8), Closed);
        }
    });
    let (mut consumers, tools) = ([0, 1, 3, 2].map(|drive| consumer.start(drive)), tools());
    for (ring, drive) in Drive::ALL.into_iter().enumerate() {
        let mut tx = Producer::create(&scene.name(&ring.to_string()), on_gpu().broadcast()).unwrap();
        consumers[..3].iter_mut().for_each(Peer::nudge);
        tx.wait_for_consumers(3, LONG).unwrap();
        let mut tx = AnyProducer::new(tx, drive, Some(&tools), LONG).unwrap();
        (0..6).for_each(|number| tx.send(&filled(length(number), number), 0).unwrap());
        consumers[3].nudge();
        tx.end.wait_for_consumers(4, LONG).unwrap();
        (6..12).for_each(|number| tx.send(&filled(length(number), number), 0).unwrap());
        tx.close(LONG).unwrap();
    }
    consumers.into_iter().for_each(Peer::finish);
}

#[test]
#[ignore = "needs a GPU"]
fn a_listener_waits_on_stream_ends() {
    let scene = Scene::new();
    let client = scene.role(|seed| {
        let (tools, seed) = (tools(), seed.parse().unwrap());
        let (tx, rx) = Channel::open(&scene.name("l"), on_gpu(), LONG).unwrap().split();
        let (mut tx, mut rx) = (tx.for_streams(&tools.gpu).unwrap(), rx.for_streams(&tools.gpu).unwrap());
        let mut back = tools.alloc(700).unwrap();
        for seed in seed..seed + 20 {
            tx.send(&tools.stream, &upload(&tools, 700, seed)).unwrap();
            rx.recv_into(&tools.stream, &mut back).unwrap();
            assert!(is_filled(&download(&tools, &back), seed));
        }
    });
    let (clients, tools) = ([0, 100].map(|seed| client.start(seed)), tools());
    let (mut listener, mut served) =
        (Listener::bind(&scene.name("l"), on_gpu()).unwrap(), std::collections::HashMap::new());
    let (mut buffer, mut left) = (tools.alloc(700).unwrap(), 0);
    while left < 2 {
        match listener.wait(LONG).unwrap() {
            Event::Joined(id, channel) => {
                let (tx, rx) = channel.split();
                served.insert(id, (tx.for_streams(&tools.gpu).unwrap(), rx.for_streams(&tools.gpu).unwrap()));
            }
            Event::Ready(id) => {
                let (tx, rx) = served.get_mut(&id).unwrap();
                if rx.peek(&tools.stream, LONG).is_ok() {
                    rx.recv_into(&tools.stream, &mut buffer).and_then(|()| tx.send(&tools.stream, &buffer)).unwrap();
                } else {
                    (_, left) = (served.remove(&id), left + 1);
                }
            }
            other => panic!("{other:?}"),
        }
    }
    clients.into_iter().for_each(Peer::finish);
}

#[test]
#[ignore = "needs a GPU"]
fn a_peer_that_cannot_see_the_ring_s_gpu_is_told_so_and_takes_no_seat() {
    let scene = Scene::new();
    let blind = scene.role(|_| fails!(Consumer::open(&scene.name("r"), LONG), NoGpu));
    let mut tx = Producer::create(&scene.name("r"), on_gpu()).unwrap();
    tx.send(b"kept", LONG).unwrap();
    blind.start_with("", &[("CUDA_VISIBLE_DEVICES", "")]).finish();
    assert_eq!(*Consumer::open(&scene.name("r"), LONG).unwrap().recv(LONG).unwrap(), *b"kept");
}
