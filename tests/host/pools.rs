//! Pools, shares and loans in host memory.

use warpring::internals::Tamperable;
use warpring::{Channel, Consumer, DType, Header, Loan, MemoryPool, PoolBuffer, Producer, Value};

use crate::common::*;
use crate::fails;

/// Far more than the ring holds.
const BYTES: usize = 3 << 20;

fn pooled(pool: &MemoryPool, seed: u64) -> PoolBuffer {
    let mut buffer = pool.alloc(BYTES).unwrap();
    buffer.as_mut_slice().unwrap().copy_from_slice(&filled(BYTES, seed));
    buffer
}

fn share(tx: &mut Producer, buffer: &PoolBuffer) -> Loan {
    tx.share(&Header::bytes(buffer.len()), &[buffer.as_slice().unwrap()], LONG).unwrap()
}

#[test]
fn a_pool_grows_reuses_and_gives_back_and_outlasts_a_lack_of_memory() {
    let pool = MemoryPool::on_host();
    let buffers: Vec<_> = (0..9).map(|seed| pooled(&pool, seed)).collect();
    assert!((0..).zip(&buffers).all(|(seed, it)| is_filled(it.as_slice().unwrap(), seed) && it.address() % 512 == 0));
    let most = pool.reserved_bytes();
    assert!((9 * BYTES..18 * BYTES).contains(&most));
    fails!(pool.alloc(1 << 41), OutOfMemory, "21990");
    fails!(pool.alloc(usize::MAX), Limit, "a pool's buffer");
    drop(buffers);
    let kept = pool.reserved_bytes();
    assert!(kept > 0 && kept < most / 2);
    let (empty, again) = (pool.alloc(0).unwrap(), pooled(&pool, 1));
    assert!(empty.as_slice().unwrap().is_empty() && pool.reserved_bytes() == kept);
    drop((empty, again));
    pool.trim();
    assert_eq!(pool.reserved_bytes(), 0);
}

#[test]
fn every_receive_takes_a_share_and_its_loan_ends_only_then() {
    let (scene, pool) = (Scene::new(), MemoryPool::on_host());
    let (mut tx, mut rx) = ends(&scene.name("r"), small());
    let receives: [fn(&mut Consumer) -> Vec<u8>; 6] = [
        |rx| rx.recv(LONG).unwrap().to_vec(),
        |rx| rx.try_recv().unwrap().to_vec(),
        |rx| rx.borrow(LONG).unwrap().to_vec(),
        |rx| rx.recv_value(LONG).unwrap().1[0].to_vec(),
        |rx| {
            let mut bytes = vec![0; BYTES];
            let (front, back) = bytes.split_at_mut(1001);
            rx.recv_with(&Header::bytes(BYTES), &mut [front, back], LONG).unwrap();
            bytes
        },
        |rx| {
            let mut bytes = Vec::new();
            rx.recv_batch(9, LONG, |_, payload| bytes.extend(payload)).unwrap();
            bytes
        },
    ];
    for (seed, receive) in (0..).zip(receives) {
        let mut buffer = pooled(&pool, seed);
        let header = Header::tensor(DType::F32, &[3, 1 << 18]).unwrap().with_tag(seed);
        let loan = tx.share(&header, &[buffer.as_slice().unwrap()], LONG).unwrap();
        assert_eq!(rx.peek(LONG).unwrap(), header);
        fails!(rx.recv_into(&mut [0; 200], LONG), Mismatch, "f32");
        fails!(loan.wait(SHORT), TimedOut, "a loan", "has not released");
        fails!(buffer.as_mut_slice(), Invalid, "on loan");
        let received = receive(&mut rx);
        assert!(received.len() == BYTES && is_filled(&received, seed));
        buffer.as_mut_slice().unwrap();
        loan.wait(SHORT).unwrap();
        tx.send(b"between", LONG).unwrap();
        assert_eq!(*rx.recv(LONG).unwrap(), *b"between");
    }
}

#[test]
fn a_borrowed_share_is_the_sender_s_memory_and_outlives_its_end_and_its_pool() {
    let (scene, pool) = (Scene::new(), MemoryPool::on_host());
    let ((mut tx, mut rx), buffer) = (ends(&scene.name("r"), small()), pooled(&pool, 1));
    let (loan, lease) = (share(&mut tx, &buffer), rx.borrow(LONG).unwrap());
    // SAFETY: the buffer has that byte, and nothing reads it meanwhile.
    unsafe { *(buffer.address() as *mut u8) ^= 0xff };
    assert_eq!(lease[0], !filled(8, 1)[0]);
    fails!(loan.wait(SHORT), TimedOut, "in leases");
    drop((rx, tx, buffer, pool));
    assert_eq!(lease[8..], filled(BYTES, 1)[8..]);
    drop(lease);
    loan.wait(LONG).unwrap();
}

#[test]
fn safe_code_cannot_write_under_a_lease() {
    let (scene, pool) = (Scene::new(), MemoryPool::on_host());
    for (name, spec) in [("r", small()), ("b", small().broadcast())] {
        let ((mut tx, mut rx), mut buffer) = (ends(&scene.name(name), spec), pooled(&pool, 1));
        let writable = buffer.as_mut_slice().unwrap();
        tx.share(&Header::bytes(BYTES), &[writable], LONG).unwrap();
        let copy = rx.borrow(LONG).unwrap();
        writable.copy_from_slice(&filled(BYTES, 2));
        assert!(is_filled(&copy, 1));
        drop(copy);

        let (loan, lease) = (share(&mut tx, &buffer), rx.borrow(LONG).unwrap());
        drop((rx, tx));
        fails!(loan.wait(SHORT), TimedOut);
        fails!(buffer.as_mut_slice(), Invalid, "on loan");
        assert!(is_filled(&lease, 2));
        drop(lease);
        buffer.as_mut_slice().unwrap();
    }
}

#[test]
fn a_sender_that_makes_no_more_calls_gives_its_memory_back() {
    let scene = Scene::new();
    scene.alone(|| {
        let (mut tx, mut rx) = ends(&scene.name("r"), small());
        let before = ring_resources();
        share(&mut tx, &pooled(&MemoryPool::on_host(), 1));
        assert!(is_filled(&rx.recv(LONG).unwrap(), 1) && ring_resources() != before);
        eventually("the region has gone from both sides", || ring_resources() == before);
    });
}

#[test]
fn parts_that_are_in_no_pool_are_copied_and_a_value_keeps_its_structure() {
    let (scene, pool) = (Scene::new(), MemoryPool::on_host());
    let ((mut tx, mut rx), buffer) = (ends(&scene.name("r"), small().slots(16)), pooled(&pool, 1));
    let (mut large, short) = (filled(BYTES, 2), filled(9, 3));
    let parts = [&buffer.as_slice().unwrap()[..1001], &large, &short, &[]];
    let value = Value::Map(vec![(Value::Text("all".into()), Value::List((0..4).map(Value::Array).collect()))]);
    let expected = parts.map(Vec::from);
    let loan = tx.share_value(&value, &parts.map(|part| (Header::bytes(part.len()), part)), LONG).unwrap();
    large.fill(0);
    let (found, arrays) = rx.recv_value(LONG).unwrap();
    assert!(found == value && arrays.iter().map(|array| array.to_vec()).eq(expected));
    loan.wait(LONG).unwrap();
    let many = vec![&short[..1]; 1000];
    fails!(tx.share(&Header::bytes(1000), &many, LONG), Invalid, "the ring holds 4096");
}

#[test]
fn a_value_that_is_dropped_at_once_is_not_reused_under_a_late_receiver() {
    let (scene, pool) = (Scene::new(), MemoryPool::on_host());
    let (mut tx, mut rx) = ends(&scene.name("r"), small());
    (0..3).for_each(|seed| _ = share(&mut tx, &pooled(&pool, seed)));
    drop(tx);
    let _others = [8, 9].map(|seed| pooled(&pool, seed));
    assert_eq!(rx.skip_to_newest().unwrap(), 2);
    assert!(is_filled(&rx.recv(LONG).unwrap(), 2));
}

#[test]
fn a_share_outlives_its_sender_whichever_side_made_the_ring() {
    let scene = Scene::new();
    let sender = scene.role(|way| {
        let name = scene.name(way);
        let mut tx = match way {
            "created" => Producer::create(&name, small()).unwrap(),
            "opened" => Producer::open(&name, LONG).unwrap(),
            _ => Channel::open(&name, small(), LONG).unwrap().split().0,
        };
        let _loan = share(&mut tx, &pooled(&MemoryPool::on_host(), 5));
        say("shared");
        pause();
    });
    for way in ["created", "opened", "channel"] {
        let (mut peer, name) = (sender.start(way), scene.name(way));
        let early = match way {
            "created" => None,
            "opened" => Some(Consumer::create(&name, small()).unwrap()),
            _ => Some(Channel::create(&name, small(), LONG).unwrap().split().1),
        };
        peer.hear();
        // A consumer that comes after the share gets the region with its seat.
        let mut rx = early.unwrap_or_else(|| Consumer::open(&name, LONG).unwrap());
        peer.kill();
        assert!(is_filled(&rx.recv(LONG).unwrap(), 5), "{way}");
        fails!(rx.recv(LONG), PeerDied);
    }
}

#[test]
fn a_receiver_that_dies_ends_a_broadcast_s_loan_once_the_others_are_done() {
    let scene = Scene::new();
    let victim = scene.role(|_| {
        let _lease =
            Consumer::open(&scene.name("r"), LONG).unwrap().borrow(LONG).map(|lease| (say("holding"), pause(), lease));
    });
    let mut tx = Producer::create(&scene.name("r"), small().broadcast()).unwrap();
    let buffer = pooled(&MemoryPool::on_host(), 1);
    share(&mut tx, &buffer).wait(SHORT).unwrap();
    let (mut victim, mut rx) = (victim.start(""), Consumer::open(&scene.name("r"), LONG).unwrap());
    tx.wait_for_consumers(2, LONG).unwrap();
    let (loan, pid) = (share(&mut tx, &buffer), victim.pid());
    victim.hear();
    victim.kill();
    fails!(loan.wait(SHORT), TimedOut, format!("pid {}", std::process::id()));
    assert!(is_filled(&rx.recv(LONG).unwrap(), 1));
    fails!(loan.wait(LONG), PeerDied, format!("pid {pid}"));
    let loan = share(&mut tx, &buffer);
    rx.recv(LONG).and_then(|_| loan.wait(LONG)).unwrap();
}

#[test]
fn a_region_is_mapped_once_and_goes_from_both_sides_when_its_pool_gives_it_back() {
    let scene = Scene::new();
    scene.alone(|| {
        let ((mut tx, mut rx), pool) = (ends(&scene.name("r"), small()), MemoryPool::on_host());
        let before = ring_resources();
        for seed in 0..20 {
            let loan = share(&mut tx, &pooled(&pool, seed));
            assert!(is_filled(&rx.recv(LONG).unwrap(), seed));
            loan.wait(LONG).unwrap();
            assert_eq!(ring_resources(), (before.0 + 2, before.1 + 2));
        }
        pool.trim();
        eventually("the receiver unmaps it", || ring_resources() == before);
        // Nobody can come for this one any more.
        let mut lonely = Producer::create(&scene.name("lonely"), small()).unwrap();
        let loan = share(&mut lonely, &pooled(&pool, 1));
        drop((lonely, pool));
        fails!(loan.wait(LONG), Closed, "this process");
        eventually("all is back", || ring_resources() == before);
    });
}

#[test]
fn a_carrier_that_points_outside_its_region_is_refused() {
    // After the label come the number of extents, and then the first one's region, offset and length.
    for (word, value, text) in
        [(19, 1 << 60, "too many"), (21, 1 << 40, "outside"), (21, u64::MAX, "outside"), (22, 8, "add up")]
    {
        let mut ring = Tamperable::new(small());
        let _loan = share(&mut ring.producer, &pooled(&MemoryPool::on_host(), 1));
        ring.store_in_slot(0, word, value);
        fails!(ring.consumer.recv(LONG), Corrupt, text);
    }
}

#[test]
fn every_replica_holds_one_whole_version_whoever_is_killed() {
    updates::run(1000, 20, small(), || None);
}
