//! Ends that run at the same time in one process: the user's kernels, and streams against each other.

use warpring::internals::starting_at;

use super::*;

#[test]
#[ignore = "needs a GPU"]
fn blocks_that_finish_out_of_order_fuse_work_into_the_copy_bit_exactly() {
    let tools = tools();
    let kernels = UserKernels::new(&tools);
    let (scale, add) = (kernels.get("scale_into_ring"), kernels.get("add_from_ring"));
    let (values, other): (Vec<f32>, _) =
        ((0..10_000).map(|index| index as f32 - 0.5).collect(), tools.stream.context().new_stream().unwrap());
    let (from, sums) = (tools.stream.clone_htod(&values).unwrap(), tools.stream.clone_htod(&[1f32; 10_000]).unwrap());
    let (from_address, sums_address) = (tools.address(&from), tools.address(&sums));
    tools.stream.synchronize().unwrap();
    for spec in [on_gpu().slots(8), small().slots(8), on_gpu().slots(8).broadcast()] {
        let (tx, rx) = ends(&Scene::new().name("r"), starting_at(spec, (1 << 32) - 50));
        let (tx, rx) = (tx.for_kernels(&tools.gpu).unwrap(), rx.for_kernels(&tools.gpu).unwrap());
        scale.launch(&other, (5, 64), Some(tx.config()), &[from_address, 10_000, 300_000]);
        add.launch(&tools.stream, (1, 96), Some(rx.config()), &[sums_address, 40_000u64.div_ceil(256)]);
        tools.stream.context().synchronize().unwrap();
        tx.check().and(rx.check()).unwrap();
    }
    assert!(tools.stream.clone_dtoh(&sums).unwrap().into_iter().eq(values.iter().map(|value| 1.0 + 6.0 * value)));
}

#[test]
#[ignore = "needs a GPU"]
fn a_wrong_length_is_a_mismatch_even_if_the_first_slot_comes_last() {
    let tools = tools();
    let scale = UserKernels::new(&tools).get("scale_into_ring");
    let (from, other) = (upload(&tools, 1024, 1), tools.stream.context().new_stream().unwrap());
    for expected in [1008, 1001, 2048] {
        let (tx, rx) = ends(&Scene::new().name("r"), on_gpu().slots(8));
        let (tx, mut rx) = (tx.for_kernels(&tools.gpu).unwrap(), receiving(rx, &tools, Wait::Spin));
        let mut buffer = tools.alloc(expected).unwrap();
        tools.stream.synchronize().unwrap();
        scale.launch(&other, (4, 64), Some(tx.config()), &[tools.address(&from), 256, 100_000_000]);
        rx.recv_into(&tools.stream, &mut buffer).unwrap();
        fails!(rx.synchronize(), Mismatch, expected, 1024);
        other.synchronize().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_s_wait_times_out_and_a_drop_releases_it() {
    let tools = tools();
    let (_tx, rx) = ends(&Scene::new().name("r"), on_gpu());
    let mut rx = AnyConsumer::new(rx, Drive::Kernel, Some(&tools), SHORT).unwrap();
    fails!(rx.recv(8), TimedOut, "message 0");
    drop(rx);

    let (_tx, rx) = ends(&Scene::new().name("r"), on_gpu());
    let (mut rx, buffer) = (rx.for_kernels(&tools.gpu).unwrap(), tools.alloc(8).unwrap());
    // Only the drop can end this wait before the scene's deadline.
    let _deadline = Scene::lasting(LONG);
    rx.set_timeout(LONG * 2);
    // SAFETY: those are its parameters.
    unsafe { tools.launch("recv_one", (1, 1), &[rx.config()], &[tools.address(&buffer), 8]) }.unwrap();
    drop(rx);
    tools.verdict().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn dropping_a_kernel_consumer_in_steady_traffic_stops_both_sides() {
    let (tools, scene) = (tools(), Scene::lasting(LONG));
    let (kernel, results) = (UserKernels::new(&tools).get("soak_recv"), tools.stream.alloc_zeros::<u64>(3).unwrap());
    let (mut tx, rx) = ends(&scene.name("r"), small().slots(64));
    let rx = rx.for_kernels(&tools.gpu).unwrap();
    kernel.launch(&tools.stream, (1, 1), Some(rx.config()), &[tools.address(&results)]);
    let producer = std::thread::spawn(move || (0..).try_for_each(|_: u64| tx.send(b"x", LONG)));
    std::thread::sleep(SHORT);
    drop(rx);
    fails!(producer.join().unwrap(), Closed);
}

#[test]
#[ignore = "needs a GPU"]
fn a_slot_frees_only_after_its_late_reader_and_a_source_may_be_dropped_at_once() {
    let tools = tools();
    let delay = UserKernels::new(&tools).get("delay");
    let senders = [0; 2].map(|_| tools.stream.context().new_stream().unwrap());
    for wait in [Wait::Spin, Wait::Park] {
        let (mut tx, mut rx) = stream_ends(&tools, on_gpu().slots(1), wait);
        let sources: Vec<_> = (0..20).map(|seed| upload(&tools, 256, seed)).collect();
        tools.stream.synchronize().unwrap();
        for ((seed, source), stream) in (0..).zip(sources).zip(senders.iter().cycle()) {
            tx.send(stream, &source).unwrap();
            drop(source);
            drop(stream.alloc_zeros::<u8>(256).unwrap());
            let slot = rx.borrow(&tools.stream, 256).unwrap();
            delay.launch(&tools.stream, (1, 1), None, &[500_000]);
            // SAFETY: the slot has that length.
            unsafe { tools.check(slot.address(), 256, seed) }.unwrap();
        }
        rx.synchronize().and(tx.synchronize()).unwrap();
        tools.verdict().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_message_over_4_gib_streams_through_a_small_ring() {
    const BYTES: usize = (4 << 30) + 4099;
    let tools = tools();
    let other = tools.stream.context().new_stream().unwrap();
    let (sent, mut received) = (tools.alloc(BYTES).unwrap(), other.alloc_zeros::<u8>(BYTES).unwrap());
    for (seed, wait) in (1..).zip([Wait::Spin, Wait::Park]) {
        // SAFETY: the buffer has that length.
        unsafe { tools.fill(tools.address(&sent), BYTES, seed) }.unwrap();
        tools.stream.synchronize().unwrap();
        let (mut tx, mut rx) = stream_ends(&tools, starting_at(RingSpec::new().gpu(0), (1 << 32) - 100_000), wait);
        std::thread::scope(|scope| {
            scope.spawn(|| rx.recv_into(&other, &mut received).and_then(|()| rx.synchronize()).unwrap());
            tx.send(&tools.stream, &sent).and_then(|()| tx.synchronize()).unwrap();
        });
        // SAFETY: the buffer has that length.
        unsafe { tools.check(tools.address(&received), BYTES, seed) }.unwrap();
        tools.verdict().unwrap();
    }
}
