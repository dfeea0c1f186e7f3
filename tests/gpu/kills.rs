//! Peers that die or stall. Never run these under MPS, where killing one client can take down the others.

use std::time::Duration;

use nix::sys::signal::Signal;

use super::*;

fn time_sliced() -> Toolbox {
    let tools = tools();
    assert!(!tools.gpu.is_under_mps(), "skip `kills` under MPS");
    tools
}

#[test]
#[ignore = "needs a GPU"]
fn every_driver_outlives_a_killed_producer_and_goes_on_in_the_same_context() {
    let scene = Scene::new();
    let victim = scene.role(|ring| {
        let tools = tools();
        let mut tx = streaming(Producer::create(&scene.name(ring), on_gpu()).unwrap(), &tools, Wait::Park);
        let (whole, partial) = (upload(&tools, 300, 1), upload(&tools, 5000, 2));
        tx.send(&tools.stream, &whole).and_then(|()| tx.synchronize()).unwrap();
        // It dies between reserve and publish, or in the middle of a long message.
        if ring.parse::<usize>().unwrap() % 2 == 0 {
            _ = tx.reserve(&tools.stream, 100).unwrap();
        } else {
            tx.send(&tools.stream, &partial).unwrap();
        }
        say("ready");
        pause();
    });
    let tools = time_sliced();
    let victims: Vec<_> = (0..8).map(|ring| victim.start(ring)).collect();
    for (ring, mut victim) in victims.into_iter().enumerate() {
        let rx = Consumer::open(&scene.name(&ring.to_string()), LONG).unwrap();
        let mut rx = AnyConsumer::new(rx, Drive::ALL[ring / 2], Some(&tools), LONG).unwrap();
        victim.hear();
        let killer = std::thread::spawn(move || (std::thread::sleep(SHORT), victim.kill()));
        // In the second case the ring's creator is dead before anything is read.
        if ring % 2 == 1 {
            eventually("the kill", || killer.is_finished());
        }
        assert!(is_filled(&rx.recv(300).unwrap(), 1));
        fails!(rx.recv(5000), PeerDied, "died");
        killer.join().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_driver_outlives_a_killed_consumer() {
    let scene = Scene::new();
    let victim = scene.role(|ring| (Consumer::open(&scene.name(ring), LONG).unwrap(), say("ready"), pause()).2);
    let tools = time_sliced();
    let victims: Vec<_> = (0..4).map(|ring| victim.start(ring)).collect();
    for (ring, mut victim) in victims.into_iter().enumerate() {
        let tx = Producer::create(&scene.name(&ring.to_string()), on_gpu()).unwrap();
        let mut tx = AnyProducer::new(tx, Drive::ALL[ring], Some(&tools), LONG).unwrap();
        victim.hear();
        let killer = std::thread::spawn(move || (std::thread::sleep(SHORT), victim.kill()));
        fails!(tx.send(&filled(5000, 1), 0), PeerDied, "consumer", "died");
        killer.join().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_stopped_peer_is_a_timeout_and_gets_only_whole_messages_when_it_resumes() {
    let scene = Scene::new();
    let consumer = scene.role(|_| {
        let tools = tools();
        let mut rx =
            AnyConsumer::new(Consumer::open(&scene.name("r"), LONG).unwrap(), Drive::Park, Some(&tools), LONG).unwrap();
        say("ready");
        pause();
        assert!(is_filled(&rx.recv(700).unwrap(), 1));
        fails!(rx.recv(700), PeerDied, "gave up");
    });
    let (mut consumer, tools) = (consumer.start(""), time_sliced());
    let mut tx =
        AnyProducer::new(Producer::create(&scene.name("r"), on_gpu()).unwrap(), Drive::Park, Some(&tools), SHORT)
            .unwrap();
    consumer.hear();
    consumer.stop();
    tx.send(&filled(700, 1), 0).unwrap();
    fails!(tx.send(&filled(700, 2), 0), TimedOut, "message 1", format!("pid {}", consumer.pid()));
    consumer.signal(Signal::SIGCONT);
    consumer.finish();
}

/// `WARPRING_CHAOS_FAULTS` and `WARPRING_CHAOS_SEED` make a long run of it.
#[test]
#[ignore = "needs a GPU"]
fn chaos_on_gpu_rings() {
    let faults = setting("WARPRING_CHAOS_FAULTS", 6);
    let scene = Scene::lasting(LONG * (4 + faults as u32 / 10));
    time_sliced();
    chaos::run(&scene, faults, on_gpu(), Duration::from_millis(800), || Some(super::tools()));
}

#[test]
#[ignore = "needs a GPU"]
fn a_killed_rank_is_named_to_all() {
    time_sliced();
    collectives::a_killed_rank_is_named(3, true);
}

/// Each kill costs a new context, so they are rarer than on the host.
#[test]
#[ignore = "needs a GPU"]
fn every_replica_holds_one_whole_version_whoever_is_killed() {
    updates::run(1000, 100, on_gpu(), || Some(time_sliced()));
}

#[test]
#[ignore = "needs a GPU"]
fn survivors_agree_whoever_is_killed_and_when() {
    survival::kill_and_shrink(4, true, 8);
}
