use std::collections::HashMap;

use warpring::{Channel, Error, Event, Listener};

use crate::common::*;
use crate::fails;

/// Accepts `count` clients from this process, and returns both sides of each.
fn connect(listener: &mut Listener, name: &str, count: usize) -> (Vec<Channel>, HashMap<u64, Channel>) {
    std::thread::scope(|scope| {
        let clients = scope.spawn(|| (0..count).map(|_| Channel::open(name, small(), LONG).unwrap()).collect());
        let served = (0..count).map(|_| match listener.wait(LONG).unwrap() {
            Event::Joined(id, channel) => (id, channel),
            other => panic!("{other:?}"),
        });
        let served = served.collect();
        (clients.join().unwrap(), served)
    })
}

fn ready(listener: &mut Listener) -> u64 {
    match listener.wait(LONG).unwrap() {
        Event::Ready(id) => id,
        other => panic!("{other:?}"),
    }
}

#[test]
fn each_side_of_a_channel_chooses_its_inbound_ring_and_the_halves_end_apart() {
    let scene = Scene::new();
    let client = scene.role(|_| {
        let (mut tx, mut rx) = Channel::open(&scene.name("c"), small().slots(2), LONG).unwrap().split();
        assert_eq!((tx.info().slots(), rx.info().slots()), (16, 2));
        tx.send(b"question", LONG).unwrap();
        tx.close(LONG).unwrap();
        assert_eq!(*rx.recv(LONG).unwrap(), *b"answer");
    });
    fails!(Channel::create(&scene.name("c"), small(), SHORT), TimedOut, "waiting for a client");
    let client = client.start("");
    let mut channel = Channel::create(&scene.name("c"), small().slots(16), LONG).unwrap();
    assert_eq!(*channel.recv(LONG).unwrap(), *b"question");
    fails!(channel.recv(LONG), Closed);
    channel.send(b"answer", LONG).unwrap();
    client.finish();
}

#[test]
fn a_sleeping_listener_wakes_for_any_of_a_hundred_clients() {
    let scene = Scene::new();
    let mut listener = Listener::bind(&scene.name("l"), small()).unwrap();
    let (mut clients, mut served) = connect(&mut listener, &scene.name("l"), 100);
    fails!(listener.wait(SHORT), TimedOut, "a client or a message");
    for index in [57, 0, 99, 57] {
        let client = &mut clients[index];
        std::thread::scope(|scope| {
            scope.spawn(|| (std::thread::sleep(SHORT), client.send(&[index as u8], LONG).unwrap()));
            // With no end: a lost wake-up meets the scene's deadline.
            let Event::Ready(id) = listener.wait(std::time::Duration::MAX).unwrap() else { panic!() };
            assert_eq!((id, &*served.get_mut(&id).unwrap().recv(LONG).unwrap()), (index as u64, &[index as u8][..]));
        });
    }
}

#[test]
fn a_busy_client_starves_nobody() {
    let scene = Scene::new();
    let mut listener = Listener::bind(&scene.name("l"), small()).unwrap();
    let (mut clients, _served) = connect(&mut listener, &scene.name("l"), 10);
    // The busy one's message is never taken, so it is always ready.
    clients[3].send(b"busy", LONG).unwrap();
    assert_eq!(ready(&mut listener), 3);
    clients[1].send(b"quiet", LONG).unwrap();
    assert!((0..10).any(|_| ready(&mut listener) == 1));
}

#[test]
fn a_dropped_channel_is_forgotten_and_a_client_that_left_is_ready() {
    let scene = Scene::new();
    let mut listener = Listener::bind(&scene.name("l"), small()).unwrap();
    let (mut clients, mut served) = connect(&mut listener, &scene.name("l"), 2);
    clients.pop();
    assert_eq!(ready(&mut listener), 1);
    fails!(served.remove(&1).unwrap().recv(LONG), Closed);
    fails!(listener.wait(SHORT), TimedOut);
    drop(listener);
    clients[0].send(b"outlives the listener", LONG).unwrap();
    assert_eq!(served.get_mut(&0).unwrap().recv(LONG).unwrap().len(), 21);
}

#[test]
fn clients_die_and_come_back_while_another_goes_on() {
    let scene = Scene::new();
    let client = scene.role(|rounds| {
        let mut channel = Channel::open(&scene.name("l"), small(), LONG).unwrap();
        for number in 0..rounds.parse().unwrap() {
            channel.send(&filled(400, number), LONG).unwrap();
            assert!(is_filled(&channel.recv(LONG).unwrap(), number));
        }
        say("served");
        pause();
    });
    let (mut listener, mut served) = (Listener::bind(&scene.name("l"), small()).unwrap(), HashMap::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut steady = client.start(3000);
            for _ in 0..5 {
                let mut victim = client.start(3);
                victim.hear();
                victim.kill();
            }
            steady.hear();
            steady.finish();
        });
        let (mut deaths, mut closes) = (0, 0);
        while (deaths, closes) != (5, 1) {
            match listener.wait(LONG).unwrap() {
                Event::Joined(id, channel) => _ = served.insert(id, channel),
                Event::Ready(id) => match served.get_mut(&id).unwrap().recv(LONG) {
                    Ok(request) => served.get_mut(&id).unwrap().send(&request, LONG).unwrap(),
                    Err(error) => {
                        *if matches!(error, Error::PeerDied { .. }) { &mut deaths } else { &mut closes } += 1;
                        served.remove(&id);
                    }
                },
                other => panic!("{other:?}"),
            }
        }
    });
}
