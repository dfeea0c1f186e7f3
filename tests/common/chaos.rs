//! Kills and stops random processes at random moments, set-up included, and restarts them.
//! A worker exits by itself only if it sees a torn message, a gap, a strange error or a leak.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::sys::signal::Signal;
use warpring::{Channel, Consumer, Error, Event, Listener, Producer, RingSpec};

use super::*;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Short enough that a stopped peer outlasts it now and then.
const PATIENCE: Duration = Duration::from_millis(40);
/// Each shape's first worker serves; the others receive from it.
const SHAPES: [(&str, usize); 3] = [("plain", 2), ("broadcast", 4), ("listener", 4)];

struct Worker<'a> {
    name: String,
    spec: RingSpec,
    tools: Option<Toolbox>,
    progress: &'a AtomicU64,
}

/// Packets, several slots, and now and then more than the ring.
fn length_of(number: u64) -> usize {
    [8, 100, 16, 700, 0, 256, 3000][number as usize % 7]
}

impl Worker<'_> {
    fn drive(&self) -> (Drive, Duration) {
        if self.tools.is_some() { (Drive::Park, PATIENCE * 10) } else { (Drive::Cpu, PATIENCE) }
    }

    fn sender(&self, end: Producer) -> Outcome<AnyProducer<'_>> {
        AnyProducer::new(end, self.drive().0, self.tools.as_ref(), self.drive().1)
    }

    fn receiver(&self, end: Consumer) -> Outcome<AnyConsumer<'_>> {
        AnyConsumer::new(end, self.drive().0, self.tools.as_ref(), self.drive().1)
    }

    fn send(&self, tx: &mut AnyProducer, number: u64, tagged: bool) -> Outcome {
        tx.send(&filled(length_of(number), number), if tagged { number } else { 0 })?;
        self.progress.fetch_add(1, Relaxed);
        Ok(())
    }

    fn recv(&self, rx: &mut AnyConsumer, number: u64) -> Outcome {
        assert!(is_filled(&rx.recv(length_of(number))?, number), "message {number} is torn or out of order");
        self.progress.fetch_add(1, Relaxed);
        Ok(())
    }

    /// One life of a ring, from meeting to the error that ends it.
    fn live(&self, shape: &str, serves: bool) -> Outcome {
        match (shape, serves) {
            ("listener", true) => self.serve(),
            ("listener", false) => {
                let (tx, rx) = Channel::open(&self.name, self.spec, LONG)?.split();
                let (mut tx, mut rx) = (self.sender(tx)?, self.receiver(rx)?);
                (1..).try_for_each(|number| self.send(&mut tx, number, false).and_then(|()| self.recv(&mut rx, number)))
            }
            (_, true) => {
                let mut tx =
                    Producer::create(&self.name, if shape == "plain" { self.spec } else { self.spec.broadcast() })?;
                tx.wait_for_consumers(1, LONG)?;
                let mut tx = self.sender(tx)?;
                (1..).try_for_each(|number| self.send(&mut tx, number, shape != "plain"))
            }
            (_, false) => {
                let mut rx = self.receiver(Consumer::open(&self.name, LONG)?)?;
                let first = match &mut rx.end {
                    Driven::Stream(end) => end.peek(&rx.tools.unwrap().stream, self.drive().1)?.tag(),
                    other => other.cpu()?.peek(self.drive().1)?.tag(),
                };
                (first.unwrap_or(1)..).try_for_each(|number| self.recv(&mut rx, number))
            }
        }
    }

    /// Ends now and then, so that its resources are counted too.
    fn serve(&self) -> Outcome {
        let (mut listener, mut clients) = (Listener::bind(&self.name, self.spec)?, std::collections::HashMap::new());
        for _ in 0..20_000 {
            match listener.wait(LONG)? {
                Event::Joined(id, channel) => {
                    let (tx, rx) = channel.split();
                    clients.insert(id, (self.sender(tx)?, self.receiver(rx)?, 1));
                }
                Event::Ready(id) => {
                    let (tx, rx, number) = clients.get_mut(&id).unwrap();
                    match self.recv(rx, *number).and_then(|()| self.send(tx, *number, false)) {
                        Ok(()) => *number += 1,
                        Err(error) => _ = (assert_is_a_fault(error), clients.remove(&id)),
                    }
                }
                _ => unreachable!(),
            }
        }
        Ok(())
    }
}

fn assert_is_a_fault(error: Box<dyn std::error::Error + Send + Sync>) {
    let error = error.into_error();
    use Error::*;
    assert!(matches!(error, Closed { .. } | PeerDied { .. } | TimedOut { .. } | Refused { .. }), "{error}");
    assert!(!matches!(error, TimedOut { timeout: LONG, .. }), "a wait outlasted every fault: {error}");
}

fn counters(scene: &Scene) -> &'static [AtomicU64] {
    let file = std::fs::File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(scene.name("progress"))
        .unwrap();
    file.set_len(4096).unwrap();
    let map = Box::leak(Box::new(memmap2::MmapRaw::map_raw(&file).unwrap()));
    // SAFETY: the mapping is leaked, and holds 512 words that are only used atomically.
    unsafe { std::slice::from_raw_parts(map.as_ptr().cast(), 512) }
}

/// `start_up` is about how long a worker takes to start, so that faults land in its set-up too.
pub fn run(scene: &Scene, faults: u64, spec: RingSpec, start_up: Duration, tools: impl Fn() -> Option<Toolbox>) {
    let worker = scene.role(|argument| {
        let (shape, index) = (argument.parse::<usize>().unwrap() / 8, argument.parse::<usize>().unwrap() % 8);
        let progress = &counters(scene)[(shape * 8 + index) * 16];
        let worker = Worker { name: scene.name(SHAPES[shape].0), spec, tools: tools(), progress };
        let mut baseline = None;
        loop {
            _ = worker.live(SHAPES[shape].0, index == 0).map_err(assert_is_a_fault);
            let held = ring_resources();
            assert_eq!((held.0, held.1), (*baseline.get_or_insert(held.0), 0), "descriptors or mappings leaked");
            assert_eq!(warpring::bindings::mapped_gpu_bytes().shared, 0, "GPU memory leaked");
        }
    });
    let (seed, counters) = (setting("WARPRING_CHAOS_SEED", 1), counters(scene));
    let torment = |shape: usize| {
        let (mut random, count) = (fastrand::Rng::with_seed(seed + shape as u64), SHAPES[shape].1);
        let mut workers: Vec<_> = (0..count).map(|index| worker.start(shape * 8 + index)).collect();
        let progress = |index: usize| counters[(shape * 8 + index) * 16].load(Relaxed);
        let nap = |random: &mut fastrand::Rng, most: Duration| std::thread::sleep(most.mul_f64(random.f64()));
        for fault in (0..faults.div_ceil(3)).rev() {
            nap(&mut random, start_up);
            let (victim, stops) = (random.usize(..count), random.bool());
            if stops {
                workers[victim].signal(Signal::SIGSTOP);
                let longest = if random.u8(..8) == 0 { PATIENCE * 2 } else { PATIENCE / 20 };
                nap(&mut random, longest);
            }
            if stops && random.bool() {
                workers[victim].signal(Signal::SIGCONT);
            } else {
                workers.remove(victim).kill();
                workers.insert(victim, worker.start(shape * 8 + victim));
            }
            if fault == 0 || random.bool() {
                let before: Vec<_> = (0..count).map(progress).collect();
                eventually(&format!("{} moves again, {fault} faults from the end", SHAPES[shape].0), || {
                    assert!(workers.iter_mut().all(Peer::is_running), "a worker failed");
                    (0..count).all(|index| progress(index) > before[index] + 8)
                });
            }
        }
        workers.into_iter().for_each(Peer::kill);
    };
    std::thread::scope(|scope| (0..SHAPES.len()).for_each(|shape| _ = scope.spawn(move || torment(shape))));
}
