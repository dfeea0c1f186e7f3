//! Peers that die, stall, fork or are signalled.

use std::time::Duration;

use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use warpring::{Consumer, Listener, Producer};

use crate::common::*;
use crate::fails;

#[test]
fn what_a_killed_producer_published_arrives_and_nothing_partial_does() {
    let scene = Scene::new();
    let producer = scene.role(|moment| {
        let mut tx = Producer::open(&scene.name("r"), LONG).unwrap();
        tx.send(&filled(300, 1), LONG).unwrap();
        match moment {
            "idle" => (say("ready"), pause()).1,
            "reserved" => (tx.reserve(100, LONG).unwrap().fill(1), say("ready"), pause()).2,
            _ => (say("ready"), tx.send(&filled(5000, 2), LONG).unwrap()).1,
        }
    });
    for moment in ["idle", "reserved", "mid-message"] {
        let mut rx = Consumer::create(&scene.name("r"), small()).unwrap();
        let mut producer = producer.start(moment);
        producer.hear();
        let pid = producer.pid();
        std::thread::sleep(SHORT);
        producer.kill();
        assert!(is_filled(&rx.recv(LONG).unwrap(), 1));
        fails!(rx.recv(LONG), PeerDied, format!("the producer (pid {pid}) died"));
        fails!(rx.try_recv(), PeerDied);
    }
}

#[test]
fn a_death_wakes_a_sleeping_end_whichever_created_the_ring() {
    let scene = Scene::new();
    let victim = scene.role(|end| {
        let name = scene.name("r");
        let _end: Box<dyn std::any::Any> = match end {
            "creating producer" => Box::new(Producer::create(&name, small()).unwrap()),
            "opening producer" => Box::new(Producer::open(&name, LONG).unwrap()),
            "creating consumer" => Box::new(Consumer::create(&name, small()).unwrap()),
            _ => Box::new(Consumer::open(&name, LONG).unwrap()),
        };
        say("ready");
        pause();
    });
    let name = scene.name("r");
    for end in ["creating producer", "opening producer", "creating consumer", "opening consumer"] {
        let mut victim = victim.start(end);
        let starve = |mut rx: Consumer| Box::new(move || rx.recv(LONG).map(drop)) as Box<dyn FnOnce() -> _ + Send>;
        let flood = |mut tx: Producer| {
            Box::new(move || (0..5).try_for_each(|_| tx.send(b"x", LONG))) as Box<dyn FnOnce() -> _ + Send>
        };
        let survivor = std::thread::spawn(match end {
            "creating producer" => starve(Consumer::open(&name, LONG).unwrap()),
            "opening producer" => starve(Consumer::create(&name, small()).unwrap()),
            "creating consumer" => flood(Producer::open(&name, LONG).unwrap()),
            _ => flood(Producer::create(&name, small()).unwrap()),
        });
        victim.hear();
        std::thread::sleep(SHORT);
        let killed = std::time::Instant::now();
        victim.kill();
        fails!(survivor.join().unwrap(), PeerDied, end.split(' ').nth(1).unwrap());
        assert!(killed.elapsed() < LONG / 2, "only the timeout woke it");
    }
}

#[test]
fn a_stalled_peer_is_a_timeout_that_names_it_and_nothing_is_garbled_afterwards() {
    let scene = Scene::new();
    let consumer = scene.role(|_| {
        let mut rx = Consumer::open(&scene.name("stalls"), LONG).unwrap();
        say("ready");
        (0..5).for_each(|number| assert_eq!(*rx.recv(LONG).unwrap(), filled(500, number)));
    });
    let mut tx = Producer::create(&scene.name("stalls"), small()).unwrap();
    let mut consumer = consumer.start("");
    consumer.hear();
    consumer.stop();
    (0..2).for_each(|number| tx.send(&filled(500, number), LONG).unwrap());
    fails!(
        tx.send(&filled(500, 2), SHORT),
        TimedOut,
        "stalls",
        "message 2",
        format!("consumer (pid {})", consumer.pid())
    );
    consumer.signal(Signal::SIGCONT);
    (2..5).for_each(|number| tx.send(&filled(500, number), LONG).unwrap());
    consumer.finish();
}

#[test]
fn a_timeout_inside_a_message_larger_than_the_ring_ends_both_sides() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), small());
    fails!(tx.send(&filled(5000, 1), SHORT), TimedOut, "full");
    fails!(tx.send(b"x", LONG), TimedOut);
    fails!(rx.recv(LONG), PeerDied, "gave up");
}

#[test]
fn a_panicking_producer_is_no_orderly_close() {
    let (tx, mut rx) = ends(&Scene::new().name("r"), small());
    let unwinds = move || {
        let _tx = tx;
        std::panic::resume_unwind(Box::new(()))
    };
    assert!(std::thread::spawn(unwinds).join().is_err());
    fails!(rx.recv(LONG), PeerDied, "gave up");
}

#[test]
fn sigint_ends_a_wait_for_a_name() {
    let scene = Scene::new();
    let opener = scene.role(|_| {
        // A shell starts background jobs with SIGINT ignored.
        // SAFETY: no handler runs.
        unsafe { signal(Signal::SIGINT, SigHandler::SigDfl) }.unwrap();
        say("opening");
        _ = Consumer::open(&scene.name("never"), Duration::MAX);
    });
    let mut opener = opener.start("");
    opener.hear();
    std::thread::sleep(SHORT);
    assert!(opener.is_running());
    opener.signal(Signal::SIGINT);
    eventually("the opener ends", || !opener.is_running());
}

#[test]
fn other_signals_change_nothing() {
    let scene = Scene::new();
    scene.alone(|| {
        extern "C" fn ignore(_: i32) {}
        // SAFETY: the handler does nothing.
        unsafe { signal(Signal::SIGUSR1, SigHandler::Handler(ignore)) }.unwrap();
        let name = scene.name("r");
        let waiter = std::thread::spawn(move || {
            let mut rx = Consumer::open(&name, LONG).unwrap();
            let mut tx = Producer::create(&format!("{name}2"), small().slot_bytes(4 << 20)).unwrap();
            let message = rx.recv(LONG).unwrap();
            (0..5).for_each(|_| tx.send(&message, LONG).unwrap());
            tx.close(LONG).unwrap();
        });
        let pester = || {
            for _ in 0..200 {
                // SAFETY: the thread has not been joined.
                unsafe {
                    nix::libc::pthread_kill(
                        std::os::unix::thread::JoinHandleExt::as_pthread_t(&waiter),
                        Signal::SIGUSR1 as i32,
                    )
                };
                std::thread::sleep(Duration::from_micros(100));
            }
        };
        pester();
        let mut tx = Producer::create(&scene.name("r"), small()).unwrap();
        pester();
        tx.send(b"still here", LONG).unwrap();
        pester();
        let mut rx = Consumer::open(&scene.name("r2"), LONG).unwrap();
        (0..5).for_each(|_| assert_eq!(*rx.recv(LONG).unwrap(), *b"still here"));
        waiter.join().unwrap();
    });
}

#[test]
fn a_forked_child_can_neither_use_an_end_nor_disturb_it() {
    let scene = Scene::new();
    scene.alone(|| {
        let (mut tx, mut rx) = ends(&scene.name("r"), small());
        let mut listener = Listener::bind(&scene.name("l"), small()).unwrap();
        (1..=2).for_each(|seed| tx.send(&filled(99, seed), LONG).unwrap());
        let lease = rx.borrow(LONG).unwrap();
        // SAFETY: the other threads of this process hold no lock that the child needs.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
            let checks = std::panic::AssertUnwindSafe(|| {
                assert_eq!(ring_resources(), (0, 0));
                fails!(tx.send(b"x", LONG), Forked);
                fails!(rx.recv(LONG), Forked);
                fails!(listener.wait(LONG), Forked);
                fails!(tx.close(LONG), Forked);
                let (mut own_tx, mut own_rx) = ends(&scene.name("child"), small());
                drop((rx, lease, listener));
                own_tx.send(b"own", LONG).unwrap();
                assert_eq!(*own_rx.recv(LONG).unwrap(), *b"own");
            });
            let failed = std::panic::catch_unwind(checks).is_err();
            // SAFETY: it ends the child without running the parent's exit handlers.
            unsafe { nix::libc::_exit(failed.into()) }
        };
        assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
        assert!(is_filled(&lease, 1) && is_filled(&rx.recv(LONG).unwrap(), 2));
        (0..2).for_each(|_| tx.try_send(b"x").unwrap());
        fails!(tx.try_send(b"x"), Full);
        fails!(Listener::bind(&scene.name("l"), small()), NameInUse);
    });
}

#[test]
fn a_living_child_does_not_hide_its_parent_s_death() {
    let scene = Scene::new();
    let parent = scene.role(|_| {
        let _tx = Producer::create(&scene.name("r"), small()).unwrap();
        pause();
        // SAFETY: the child only sleeps and exits.
        if let ForkResult::Child = unsafe { fork() }.unwrap() {
            say("forked");
            while scene.folder().exists() {
                std::thread::sleep(SHORT);
            }
            // SAFETY: it ends the child without running the parent's exit handlers.
            unsafe { nix::libc::_exit(0) }
        }
        pause();
    });
    let mut parent = parent.start("");
    let mut rx = Consumer::open(&scene.name("r"), LONG).unwrap();
    parent.nudge();
    parent.hear();
    parent.kill();
    fails!(rx.recv(LONG), PeerDied);
    Producer::create(&scene.name("r"), small()).unwrap();
}

/// It counts the thread's own time on a core, which a busy machine does not lengthen.
#[test]
fn a_wait_on_an_empty_or_full_ring_sleeps() {
    use nix::sys::resource::{UsageWho, getrusage};
    use nix::sys::time::TimeValLike;
    let used = || getrusage(UsageWho::RUSAGE_THREAD).map(|usage| usage.user_time() + usage.system_time()).unwrap();
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), small().slots(1));
    let (before, second) = (used(), Duration::from_secs(1));
    fails!(rx.recv(second), TimedOut);
    fails!(tx.send(b"x", second).and_then(|()| tx.send(b"x", second)), TimedOut);
    assert!((used() - before).num_milliseconds() < 20, "over 1% of a core");
}

#[test]
fn both_ends_on_one_core_lose_no_wake_up() {
    let scene = Scene::new();
    scene.alone(|| {
        // SAFETY: the set is plain data that outlives the calls.
        unsafe {
            let mut cores = std::mem::zeroed();
            nix::libc::CPU_SET(nix::libc::sched_getcpu() as usize, &mut cores);
            assert_eq!(nix::libc::sched_setaffinity(0, size_of_val(&cores), &cores), 0);
        }
        let (mut tx, mut rx) = ends(&scene.name("r"), small().slots(1));
        // Waits with no end: a lost wake-up meets the scene's deadline.
        let producer = std::thread::spawn(move || {
            for number in 0..3000u64 {
                std::thread::sleep(Duration::from_micros(number % 120));
                tx.send(&number.to_le_bytes(), Duration::MAX).unwrap();
            }
        });
        for number in 0..3000u64 {
            std::thread::sleep(Duration::from_micros(number % 170));
            assert_eq!(*rx.recv(Duration::MAX).unwrap(), number.to_le_bytes());
        }
        producer.join().unwrap();
    });
}

/// `WARPRING_CHAOS_FAULTS` and `WARPRING_CHAOS_SEED` make a long run of it.
#[test]
fn chaos_on_host_rings() {
    let faults = setting("WARPRING_CHAOS_FAULTS", 150);
    chaos::run(&Scene::lasting(LONG * (4 + faults as u32 / 100)), faults, small(), Duration::from_millis(8), || None);
}
