//! Pools, shares and loans on streams, and collectives in registered pools.

use cudarc::driver::result::{memcpy_dtoh_sync, memcpy_htod_async};
use warpring::internals::launches;
use warpring::{DType, Header, MemoryPool, Op, PoolBuffer, RawBuffer, Source, Value};

use super::collectives::{floats, on_every_rank};
use super::*;

const BYTES: usize = (3 << 20) + 8;

fn pooled(tools: &Toolbox, pool: &MemoryPool, bytes: usize, seed: u64) -> (PoolBuffer, RawBuffer) {
    let buffer = pool.alloc(bytes).unwrap();
    // SAFETY: the buffer has that length, and a pool frees it only behind queued work.
    let raw = unsafe {
        tools.fill(buffer.address(), bytes, seed).unwrap();
        RawBuffer::new(buffer.address(), bytes)
    };
    (buffer, raw)
}

#[test]
#[ignore = "needs a GPU"]
fn a_share_reaches_every_kind_of_receiver_in_another_process() {
    let scene = Scene::new();
    let specs = || {
        [on_gpu(), small()]
            .into_iter()
            .flat_map(|spec| [Drive::Cpu, Drive::Spin, Drive::Park].map(|drive| (spec, drive)))
    };
    let receiver = scene.role(|_| {
        let tools = tools();
        for (ring, (_, drive)) in specs().enumerate() {
            // A receive that came first would get a copy.
            pause();
            let mut rx = AnyConsumer::new(
                Consumer::open(&scene.name(&ring.to_string()), LONG).unwrap(),
                drive,
                Some(&tools),
                LONG,
            )
            .unwrap();
            (1..3).for_each(|seed| assert!(is_filled(&rx.recv(BYTES).unwrap(), seed)));
            match &mut rx.end {
                Driven::Stream(end) => {
                    let lease = end.borrow(&tools.stream, BYTES).unwrap();
                    // SAFETY: the lease has that length.
                    unsafe { tools.check(lease.address(), BYTES, 3) }.unwrap();
                    lease.release().unwrap();
                    tools.verdict().unwrap();
                }
                other => assert!(is_filled(&other.cpu().unwrap().borrow(LONG).unwrap(), 3)),
            }
        }
        machine::assert_only_own_gpu_is_open();
    });
    let (mut receiver, tools) = (receiver.start(""), tools());
    let pool = MemoryPool::on_gpu(&tools.gpu);
    for (ring, (spec, _)) in specs().enumerate() {
        let mut tx = Producer::create(&scene.name(&ring.to_string()), spec).unwrap().for_streams(&tools.gpu).unwrap();
        let (header, elsewhere) = (Header::bytes(BYTES), upload(&tools, BYTES, 2));
        let (first, third) = (pooled(&tools, &pool, BYTES, 1), pooled(&tools, &pool, BYTES, 3));
        let loans = [&first.1 as &dyn Source, &elsewhere, &third.1]
            .map(|part| tx.share(&tools.stream, &header, &[part]).unwrap());
        receiver.nudge();
        loans.iter().for_each(|loan| loan.wait(LONG).unwrap());
    }
    receiver.finish();
    pool.trim();
    assert_eq!(pool.reserved_bytes(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_late_receiver_holds_no_stream_and_takes_many_parts_in_few_launches() {
    let tools = tools();
    let (pool, (mut tx, mut rx)) =
        (MemoryPool::on_gpu(&tools.gpu), stream_ends(&tools, RingSpec::new().gpu(0), Wait::Spin));
    let lengths = (0..200).map(|part| [40_000, 1, 777, 100_003][part % 4]);
    let parts: Vec<_> = (0..).zip(lengths.clone()).map(|(seed, bytes)| pooled(&tools, &pool, bytes, seed)).collect();
    let header = Header::bytes(lengths.clone().sum());
    let loan =
        tx.share(&tools.stream, &header, &Vec::from_iter(parts.iter().map(|part| &part.1 as &dyn Source))).unwrap();
    tx.synchronize().unwrap();
    fails!(loan.wait(SHORT), TimedOut);
    let (mut all, before) = (tools.alloc(header.len()).unwrap(), launches());
    rx.recv_into(&tools.stream, &mut all).unwrap();
    assert_eq!(launches() - before, 3);
    loan.wait(LONG).unwrap();
    assert!(download(&tools, &all) == Vec::from_iter((0..).zip(lengths).flat_map(|(seed, bytes)| filled(bytes, seed))));
    fails!(pool.alloc(1 << 41), OutOfMemory, "GPU");
    pool.alloc(8).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn a_receive_that_was_queued_before_the_first_share_gets_a_copy() {
    let tools = tools();
    let (pool, (mut tx, mut rx)) = (MemoryPool::on_gpu(&tools.gpu), posting_ahead(&tools, on_gpu(), Wait::Spin));
    let (other, (_buffer, raw)) = (tools.stream.context().new_stream().unwrap(), pooled(&tools, &pool, 5000, 1));
    let mut received = [(); 2].map(|()| other.alloc_zeros::<u8>(5000).unwrap());
    rx.recv_into(&other, &mut received[0]).unwrap();
    let long_key =
        Value::Map(vec![(Value::Text("k".repeat(tx.info().slots() * tx.info().slot_bytes())), Value::Array(0))]);
    fails!(
        tx.share_value(&tools.stream, &long_key, &[(Header::bytes(5000), &raw)]),
        Invalid,
        "keys, shapes and scalars"
    );
    let loans = [(); 2].map(|()| tx.share(&tools.stream, &Header::bytes(5000), &[&raw]).unwrap());
    rx.recv_into(&other, &mut received[1]).unwrap();
    loans.iter().for_each(|loan| loan.wait(LONG).unwrap());
    assert!(received.iter().all(|buffer| is_filled(&download(&tools, buffer), 1)));
}

#[test]
#[ignore = "needs a GPU"]
fn a_stream_takes_a_share_of_host_memory_and_a_kernel_is_refused() {
    let (scene, tools) = (Scene::new(), tools());
    let mut buffer = MemoryPool::on_host().alloc(BYTES).unwrap();
    buffer.as_mut_slice().unwrap().copy_from_slice(&filled(BYTES, 1));
    let [rx, refused] = ["r", "k"].map(|name| {
        let (mut tx, rx) = ends(&scene.name(name), small());
        tx.share(&Header::bytes(BYTES + 2), &[buffer.as_slice().unwrap(), b"ab"], LONG).unwrap();
        rx
    });
    let (mut rx, mut received) = (rx.for_streams(&tools.gpu).unwrap(), tools.alloc(BYTES + 2).unwrap());
    rx.recv_into(&tools.stream, &mut received).unwrap();
    assert!(download(&tools, &received) == [&filled(BYTES, 1)[..], b"ab"].concat());
    fails!(refused.for_kernels(&tools.gpu), Refused, "shares values");
}

/// Ranks that take turns, or go through the host, stage every call. They must give the same bits all the same.
#[test]
#[ignore = "needs a GPU"]
fn an_all_reduce_gives_the_same_bits_whether_or_not_every_buffer_is_in_a_registered_pool() {
    const MOST: usize = 800_001;
    const MEDIUM: usize = 270_003;
    on_every_rank(&[2, 3, 8], true, |join| {
        let mut member = join();
        let ((rank, size), (group, tools)) = (member.place(), member.gpu.as_mut().unwrap());
        let pool = MemoryPool::on_gpu(&tools.gpu);
        fails!(group.register(&MemoryPool::on_host(), LONG), Invalid, "on the host");
        let early = pool.alloc(4 * MOST + 4096).unwrap();
        group.register(&pool, LONG).unwrap();
        let (late, loose) = (pool.alloc(32 << 20).unwrap(), tools.alloc(4 * MOST + 4096).unwrap());
        let can_be_direct = group.wait_mode().0 == Wait::Spin && !group.wait_mode().1.contains("host memory");
        // Where the last rank's buffer lies, and whether that is registered by then.
        let places = [(early.address() + 512, true), (tools.address(&loose), false), (early.address() + 4, false)];
        let places = places.into_iter().chain([(late.address(), false), (late.address(), true)]);
        for (lap, (place, is_registered)) in places.enumerate() {
            if lap == 4 {
                group.register(&pool, LONG).unwrap();
            }
            let address = if rank == size - 1 { place } else { early.address() + 16 * rank as u64 };
            for (op, len) in [(Op::Sum, MOST), (Op::Max, 600_000), (Op::Sum, MEDIUM), (Op::Sum, 1000)] {
                let guarded = |values: Vec<f32>| [values, vec![-7.0; 9]].concat();
                let (mut values, before) = (guarded(floats(rank + lap, len)), launches());
                // SAFETY: each place has room for the values, and the toolbox outlives the group.
                unsafe {
                    memcpy_htod_async(address, &values, tools.stream.cu_stream()).unwrap();
                    let mut raw = RawBuffer::new(address, 4 * len).with_dtype(DType::F32);
                    group.all_reduce(&tools.raw_stream(), &mut raw, op).and_then(|()| group.synchronize()).unwrap();
                    memcpy_dtoh_sync(&mut values, address).unwrap();
                }
                let combine = |a: f32, b: f32| if op == Op::Sum { a + b } else { a.max(b) };
                let all = (0..size).map(|rank| floats(rank + lap, len));
                let expected = all.reduce(|all, next| all.into_iter().zip(next).map(|(a, b)| combine(a, b)).collect());
                assert!(values == guarded(expected.unwrap()), "{op:?} of {len}, lap {lap}, rank {rank} of {size}");
                if can_be_direct && len == MEDIUM && machine::gpu_count() == 1 {
                    assert_eq!(launches() - before, 1, "lap {lap}");
                } else if can_be_direct && machine::gpu_count() == 1 && (op, size) == (Op::Max, rank + 1) {
                    // The vote, the pass if its own buffer is in the pool, and one or two steps in bulk.
                    assert_eq!(launches() - before, 2 + u64::from(is_registered) + u64::from(size > 2), "lap {lap}");
                }
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_pool_reuses_its_memory_and_dropped_rings_go_beside_a_captured_end() {
    let tools = tools();
    let (pool, (mut tx, _rx)) = (MemoryPool::on_gpu(&tools.gpu), stream_ends(&tools, on_gpu(), Wait::Spin));
    let (_buffer, raw) = pooled(&tools, &pool, 100, 1);
    // SAFETY: the toolbox outlives the end.
    let _graph = tools.capture(|| Ok(tx.send(&unsafe { tools.raw_stream() }, &raw)?)).unwrap();
    (0..40).for_each(|seed| drop(pooled(&tools, &pool, 64 << 20, seed)));
    assert!(pool.reserved_bytes() <= 256 << 20, "{pool:?}");
    let before = ring_resources().1;
    (0..200).for_each(|_| drop(stream_ends(&tools, small(), Wait::Spin)));
    assert!(ring_resources().1 <= before + 64, "{} mappings are left of 400", ring_resources().1 - before);
}

#[test]
#[ignore = "needs a GPU"]
fn a_late_rank_does_not_write_to_a_pooled_buffer_whose_call_has_failed() {
    on_every_rank(&[2], true, |join| {
        for len in [270_003, 4 << 20] {
            let mut member = join();
            let ((rank, _), (group, tools)) = (member.place(), member.gpu.as_mut().unwrap());
            let pool = MemoryPool::on_gpu(&tools.gpu);
            let (buffer, raw) = pooled(tools, &pool, 4 * len, 1);
            group.register(&pool, LONG).unwrap();
            group.set_timeout(SHORT);
            for turn in 0..2 {
                if turn == rank {
                    // SAFETY: the toolbox outlives the group.
                    let queued =
                        group.all_reduce(&unsafe { tools.raw_stream() }, &mut raw.with_dtype(DType::F32), Op::Sum);
                    assert!(queued.and_then(|()| group.synchronize()).is_err() || rank == 1);
                    // SAFETY: the buffer has that length.
                    unsafe { tools.fill(buffer.address(), 4 * len, 2) }.unwrap();
                    tools.stream.synchronize().unwrap();
                }
                member.host.barrier(LONG).unwrap();
            }
            // SAFETY: as above.
            unsafe { tools.check(buffer.address(), 4 * len, 2) }.unwrap();
            tools.verdict().unwrap();
        }
    });
}
