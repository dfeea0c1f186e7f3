//! Updates to four replicas through a pool, while senders and replicas are killed at random.

use std::time::Duration;

use warpring::{Consumer, Error, Header, MemoryPool, Producer, RawBuffer, RingSpec};

use super::*;

const REPLICAS: usize = 4;
const PARTS: usize = 3;
const PART_BYTES: usize = 1 << 20;

/// A replica that is killed may be inside its copy, but one that lives has one whole version at every other moment.
fn replicate(name: &str, tools: Option<&Toolbox>) -> ! {
    let (mut baseline, drive) = (None, if tools.is_some() { Drive::Park } else { Drive::Cpu });
    loop {
        // A sender may be killed at any point of the handshake.
        let Ok(rx) = Consumer::open(name, LONG) else { continue };
        let mut rx = AnyConsumer::new(rx, drive, tools, LONG).unwrap();
        let error = loop {
            let peeked = match &mut rx.end {
                Driven::Stream(end) => end.peek(&tools.unwrap().stream, LONG),
                other => other.cpu().unwrap().peek(LONG),
            };
            let Ok(version) = peeked.as_ref().map(|header| header.tag().unwrap()) else { break peeked.unwrap_err() };
            // Once it has been seen, nothing can keep it from arriving.
            let update = rx.recv(PARTS * PART_BYTES).unwrap();
            assert!(update.chunks(PART_BYTES).all(|part| is_filled(part, version)), "version {version} is torn");
        };
        assert!(matches!(error, Error::PeerDied { .. }), "{error}");
        drop(rx);
        let descriptors = *baseline.get_or_insert(ring_resources().0);
        eventually("the dead sender's pool is gone", || ring_resources() == (descriptors, 0));
    }
}

fn update_for_ever(name: &str, spec: RingSpec, tools: Option<&Toolbox>) {
    let tx = Producer::create(name, spec.broadcast()).unwrap();
    let mut tx = AnyProducer::new(tx, if tools.is_some() { Drive::Park } else { Drive::Cpu }, tools, LONG).unwrap();
    let pool = tools.map_or_else(MemoryPool::on_host, |tools| MemoryPool::on_gpu(&tools.gpu));
    let mut parts = [(); PARTS].map(|()| pool.alloc(PART_BYTES).unwrap());
    for version in u64::from(std::process::id()) << 32.. {
        tx.end.wait_for_consumers(REPLICAS, LONG).unwrap();
        // Now and then a part moves to a region that nobody has mapped yet.
        if version % 8 == 7 {
            parts[0] = tools
                .map_or_else(MemoryPool::on_host, |tools| MemoryPool::on_gpu(&tools.gpu))
                .alloc(PART_BYTES)
                .unwrap();
        }
        let header = Header::bytes(PARTS * PART_BYTES).with_tag(version);
        let loan = match (&mut tx.end, tools) {
            (Driven::Stream(end), Some(tools)) => {
                // SAFETY: the buffers have that length, and are kept until the loan ends.
                let raw = parts.each_ref().map(|part| unsafe {
                    tools.fill(part.address(), PART_BYTES, version).unwrap();
                    RawBuffer::new(part.address(), PART_BYTES)
                });
                end.share(&tools.stream, &header, &raw.each_ref().map(|part| part as _))
            }
            (other, _) => {
                parts
                    .iter_mut()
                    .for_each(|part| part.as_mut_slice().unwrap().copy_from_slice(&filled(PART_BYTES, version)));
                other.cpu().unwrap().share(&header, &parts.each_ref().map(|part| part.as_slice().unwrap()), LONG)
            }
        };
        let ended = loan.unwrap().wait(LONG);
        assert!(matches!(ended, Ok(()) | Err(Error::PeerDied { .. })), "{ended:?}");
        say(version);
    }
}

/// About `between_kills` updates pass between two kills.
pub fn run(updates: usize, between_kills: usize, spec: RingSpec, tools: impl Fn() -> Option<Toolbox>) {
    let scene = Scene::lasting(20 * LONG);
    let replica = scene.role(|_| replicate(&scene.name("r"), tools().as_ref()));
    let sender = scene.role(|_| update_for_ever(&scene.name("r"), spec, tools().as_ref()));
    let (mut random, mut sending) = (fastrand::Rng::with_seed(setting("WARPRING_CHAOS_SEED", 1)), sender.start(""));
    let mut replicas: Vec<_> = (0..REPLICAS).map(|_| replica.start("")).collect();
    for _ in 0..updates {
        sending.hear();
        assert!(replicas.iter_mut().all(Peer::is_running), "a replica failed");
        if random.usize(..between_kills) != 0 {
            continue;
        }
        std::thread::sleep(Duration::from_micros(random.u64(..3000)));
        if random.bool() {
            sending.kill();
            sending = sender.start("");
        } else {
            replicas.swap_remove(random.usize(..REPLICAS)).kill();
            replicas.push(replica.start(""));
        }
    }
    replicas.into_iter().chain([sending]).for_each(Peer::kill);
}
