//! What more peers, idleness and a death cost: `cargo bench --bench scaling`. Peers are threads,
//! except for the one that is killed. GPU rows appear if there is a GPU that is not under MPS.

use std::collections::HashMap;
use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use warpring::internals::{AnyConsumer, Drive, Toolbox};
use warpring::{Channel, Consumer, Event, Listener, Producer, RingSpec};

const TIMEOUT: Duration = Duration::from_secs(30);

fn name(what: &str) -> String {
    format!("scaling-{}-{what}", std::process::id())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Nanoseconds for each 64-byte message that reaches every consumer.
fn broadcast(consumers: usize) -> f64 {
    const MESSAGES: u32 = 300_000;
    let name = name("broadcast");
    let mut tx = Producer::create(&name, RingSpec::new().slots(1024).slot_bytes(64).broadcast()).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..consumers {
            scope.spawn(|| {
                let mut rx = Consumer::open(&name, TIMEOUT).unwrap();
                let mut message = [0; 64];
                for number in 0..MESSAGES {
                    rx.recv_into(&mut message, TIMEOUT).unwrap();
                    assert_eq!(message[63], number as u8);
                }
            });
        }
        tx.wait_for_consumers(consumers, TIMEOUT).unwrap();
        let started = Instant::now();
        (0..MESSAGES).for_each(|number| tx.send(&[number as u8; 64], TIMEOUT).unwrap());
        tx.flush(TIMEOUT).unwrap();
        started.elapsed().as_nanos() as f64 / f64::from(MESSAGES)
    })
}

/// Nanoseconds for each 8-byte request and reply, while `busy` of the clients take turns.
fn listener(clients: usize, busy: usize) -> f64 {
    const ROUNDS: usize = 100_000;
    let (name, spec) = (name("listener"), RingSpec::new().slot_bytes(64).slots(64));
    let (mut listener, mut served, mut word) = (Listener::bind(&name, spec).unwrap(), HashMap::new(), [0; 8]);
    std::thread::scope(|scope| {
        let timing = scope.spawn(|| {
            let mut channels: Vec<_> = (0..clients).map(|_| Channel::open(&name, spec, TIMEOUT).unwrap()).collect();
            let (started, mut reply) = (Instant::now(), [0; 8]);
            for round in 0..ROUNDS {
                let channel = &mut channels[round * 37 % busy];
                channel.send(&round.to_le_bytes(), TIMEOUT).unwrap();
                channel.consumer().recv_into(&mut reply, TIMEOUT).unwrap();
                assert_eq!(reply, round.to_le_bytes());
            }
            started.elapsed().as_nanos() as f64 / ROUNDS as f64
        });
        for _ in 0..clients + ROUNDS {
            match listener.wait(TIMEOUT).unwrap() {
                Event::Joined(id, channel) => _ = served.insert(id, channel),
                Event::Ready(id) => {
                    let channel = served.get_mut(&id).unwrap();
                    channel
                        .consumer()
                        .recv_into(&mut word, TIMEOUT)
                        .and_then(|_| channel.send(&word, TIMEOUT))
                        .unwrap();
                }
                other => panic!("{other:?}"),
            }
        }
        timing.join().unwrap()
    })
}

/// The share of a core, in percent, that the whole process uses while `wait` runs.
fn idle(wait: impl FnOnce(Duration)) -> f64 {
    let used = || {
        getrusage(UsageWho::RUSAGE_SELF)
            .map(|usage| (usage.user_time() + usage.system_time()).num_microseconds())
            .unwrap()
    };
    let (before, started) = (used(), Instant::now());
    wait(Duration::from_secs(2));
    (used() - before) as f64 / started.elapsed().as_micros() as f64 * 100.0
}

fn report_idle(tools: Option<&Toolbox>) {
    let ends = |spec: RingSpec| {
        (Producer::create(&name("idle"), spec.slots(1)).unwrap(), Consumer::open(&name("idle"), TIMEOUT).unwrap())
    };
    let (mut tx, mut rx) = ends(RingSpec::new());
    println!("idle, empty ring:      {:.3}% of a core", idle(|time| drop(rx.recv(time).unwrap_err())));
    tx.send(b"x", TIMEOUT).unwrap();
    println!("idle, full ring:       {:.3}% of a core", idle(|time| drop(tx.send(b"x", time).unwrap_err())));
    drop((tx, rx));
    let mut listener = Listener::bind(&name("idle"), RingSpec::new()).unwrap();
    println!("idle, listener:        {:.3}% of a core", idle(|time| drop(listener.wait(time).unwrap_err())));
    drop(listener);
    let Some(tools) = tools else { return };
    let (tx, mut rx) = ends(RingSpec::new().gpu(0));
    let tx = tx.for_streams(&tools.gpu).unwrap();
    println!("idle, CPU end, GPU peer: {:.3}% of a core", idle(|time| drop(rx.recv(time).unwrap_err())));
    drop((tx, rx));
    let (_tx, rx) = ends(RingSpec::new().gpu(0));
    let mut rx = rx.for_streams(&tools.gpu).unwrap();
    rx.set_post_ahead(true);
    let synchronize = |time| {
        rx.set_timeout(time);
        rx.borrow(&tools.stream, 8).unwrap();
        rx.synchronize().unwrap_err();
    };
    println!("idle, parked stream:   {:.3}% of a core", idle(synchronize));
}

/// Milliseconds from the peer's SIGKILL, and from its being reaped, to the survivor's error.
fn death(drive: Drive, tools: Option<&Toolbox>) -> (f64, f64) {
    let name = name("death");
    let rx = Consumer::create(&name, tools.map_or(RingSpec::new(), |_| RingSpec::new().gpu(0))).unwrap();
    let mut rx = AnyConsumer::new(rx, drive, tools, TIMEOUT).unwrap();
    let mut victim =
        Command::new(std::env::current_exe().unwrap()).env("VICTIM_OF", &name).stdin(Stdio::piped()).spawn().unwrap();
    rx.recv(1).unwrap();
    let killer = std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(200));
        let killed = Instant::now();
        victim.kill().and_then(|()| victim.wait()).unwrap();
        (killed, Instant::now())
    });
    assert!(rx.recv(1).unwrap_err().to_string().ends_with("died"));
    let (noticed, (killed, exited)) = (Instant::now(), killer.join().unwrap());
    ((noticed - killed).as_secs_f64() * 1e3, noticed.saturating_duration_since(exited).as_secs_f64() * 1e3)
}

fn main() {
    if let Ok(name) = std::env::var("VICTIM_OF") {
        let mut tx = Producer::open(&name, TIMEOUT).unwrap();
        tx.send(b"x", TIMEOUT).unwrap();
        _ = std::io::stdin().read(&mut [0]);
        return;
    }
    let repeat = |measure: &dyn Fn() -> f64| median((0..5).map(|_| measure()).collect());
    for consumers in [1, 2, 4, 8] {
        println!("broadcast to {consumers}:        {:.0} ns a message", repeat(&|| broadcast(consumers)));
    }
    for clients in [1, 10, 100] {
        // Each pair runs back to back, since the distance between two cores changes as threads move.
        let cost = median((0..9).map(|_| listener(clients, 1) / listener(1, 1)).collect());
        let all_busy = repeat(&|| listener(clients, clients));
        println!(
            "listener with {clients:3}:     {all_busy:.0} ns a request from any; one busy client takes {cost:.2}x its time alone"
        );
    }
    let tools = Toolbox::new(0).ok().filter(|tools| !tools.gpu.is_under_mps());
    report_idle(tools.as_ref());
    let on_gpu = tools.iter().flat_map(|tools| Drive::ALL.map(|drive| (drive, Some(tools))));
    for (drive, tools) in [(Drive::Cpu, None)].into_iter().chain(on_gpu) {
        let (after_kill, after_exit) = (0..3)
            .map(|_| death(drive, tools))
            .fold((0f64, 0f64), |worst, one| (worst.0.max(one.0), worst.1.max(one.1)));
        let ring = if tools.is_some() { "GPU" } else { "host" };
        println!(
            "PeerDied, {} wait, {ring} ring: at worst {after_exit:.1} ms after the exit, {after_kill:.1} ms after the kill",
            drive.name()
        );
    }
}
