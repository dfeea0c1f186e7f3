//! Nothing on the data path or in a drop may wait for the GPU behind a pending wait, or allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use warpring::{Channel, Handles};

use super::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
#[ignore = "needs a GPU"]
fn calls_neither_allocate_nor_wait_even_a_first_send_beside_a_pending_wait() {
    let tools = tools();
    let other = tools.stream.context().new_stream().unwrap();
    let (sent, mut received) = (upload(&tools, 700, 1), other.alloc_zeros::<u8>(700).unwrap());
    for wait in [Wait::Spin, Wait::Park] {
        let (mut tx, mut rx) = posting_ahead(&tools, on_gpu(), wait);
        let mut allocations = Vec::with_capacity(2);
        // The first time round, each driver function is looked up, and each end gets its quota.
        for _ in 0..2 {
            let before = ALLOCATIONS.get();
            // Nothing has been sent, so a call that waited would time out.
            for length in [8, 700].into_iter().cycle().take(20) {
                rx.recv_into(&other, &mut received.slice_mut(..length)).unwrap();
                rx.borrow(&other, 100).unwrap().release().unwrap();
            }
            for length in [8, 700].into_iter().cycle().take(20) {
                tx.send_with(&tools.stream, &length.into(), &[&sent.slice(..3), &sent.slice(3..length)]).unwrap();
                tx.reserve(&tools.stream, 100).unwrap().publish().unwrap();
            }
            allocations.push(ALLOCATIONS.get() - before);
        }
        assert_eq!(allocations[1], 0);
        rx.synchronize().unwrap();
        assert!(is_filled(&download(&tools, &received), 1));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn one_ring_comes_and_goes_while_another_waits() {
    let tools = tools();
    let other = tools.stream.context().new_stream().unwrap();
    let (sent, mut received) = (upload(&tools, 99, 1), other.alloc_zeros::<u8>(99).unwrap());
    for wait in [Wait::Spin, Wait::Park] {
        let (mut tx, mut rx) = posting_ahead(&tools, on_gpu(), wait);
        rx.recv_into(&other, &mut received).unwrap();
        for spec in [on_gpu(), on_gpu().handles(Handles::Ipc), small()] {
            let (mut passing_tx, mut passing_rx) = stream_ends(&tools, spec, wait);
            // This end's own work is stuck behind the wait too.
            passing_tx.send(&other, &sent).unwrap();
            passing_rx.borrow(&other, 99).unwrap();
        }
        tx.send(&tools.stream, &sent).unwrap();
        rx.synchronize().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_dropped_producer_s_queued_sends_arrive_before_its_close() {
    let tools = tools();
    let delay = UserKernels::new(&tools).get("delay");
    let (_busy_tx, mut busy_rx) = posting_ahead(&tools, on_gpu(), Wait::Spin);
    let other = tools.stream.context().new_stream().unwrap();
    busy_rx.borrow(&other, 8).unwrap();
    let (tx, mut rx) = ends(&Scene::new().name("r"), small());
    let (mut tx, sent) = (streaming(tx, &tools, Wait::Spin), upload(&tools, 300, 1));
    delay.launch(&tools.stream, (1, 1), None, &[20_000_000]);
    tx.send(&tools.stream, &sent).unwrap();
    drop(tx);
    assert!(is_filled(&rx.recv(LONG).unwrap(), 1));
    fails!(rx.recv(LONG), Closed);
}

#[test]
#[ignore = "needs a GPU"]
fn a_dropped_broadcast_consumer_gates_until_its_queued_receives_are_done() {
    let tools = tools();
    let delay = UserKernels::new(&tools).get("delay");
    let (_busy_tx, mut busy_rx) = posting_ahead(&tools, on_gpu(), Wait::Spin);
    let other = tools.stream.context().new_stream().unwrap();
    busy_rx.borrow(&other, 8).unwrap();
    let (mut tx, rx) = ends(&Scene::new().name("b"), small().slots(1).broadcast());
    let (mut rx, mut received) = (receiving(rx, &tools, Wait::Spin), tools.alloc(200).unwrap());
    tx.send(&filled(200, 1), LONG).unwrap();
    delay.launch(&tools.stream, (1, 1), None, &[50_000_000]);
    rx.recv_into(&tools.stream, &mut received).unwrap();
    drop(rx);
    (2..9).for_each(|seed| tx.send(&filled(200, seed), LONG).unwrap());
    assert!(is_filled(&download(&tools, &received), 1));
}

#[test]
#[ignore = "needs a GPU"]
fn a_drop_during_another_stream_s_capture_spares_it() {
    let tools = tools();
    let other = tools.stream.context().new_stream().unwrap();
    let (sent, target) = (upload(&tools, 99, 1), tools.alloc(99).unwrap());
    let (address, (mut tx, rx)) = (tools.address(&target), stream_ends(&tools, on_gpu(), Wait::Spin));
    tx.send(&other, &sent).unwrap();
    let graph = tools.capture(|| {
        drop((tx, rx));
        // SAFETY: the buffer has that length.
        unsafe { tools.fill(address, 99, 2) }
    });
    graph.unwrap().launch().unwrap();
    assert!(is_filled(&download(&tools, &target), 2));
}

#[test]
#[ignore = "needs a GPU"]
fn both_sides_send_first_on_one_hardware_queue_and_exit_without_closing() {
    let scene = Scene::new();
    let side = scene.role(|side| {
        let tools = tools();
        let meet = if side == "creates" { Channel::create } else { Channel::open };
        let (tx, rx) = meet(&scene.name("c"), on_gpu(), LONG).unwrap().split();
        let (mut tx, mut rx) = (tx.for_streams(&tools.gpu).unwrap(), rx.for_streams(&tools.gpu).unwrap());
        let (fits, too_big, mut received) =
            (upload(&tools, 1024, 1), upload(&tools, 1025, 2), tools.alloc(1024).unwrap());
        for _ in 0..10 {
            tx.send(&tools.stream, &fits).and_then(|()| rx.recv_into(&tools.stream, &mut received)).unwrap();
        }
        rx.synchronize().unwrap();
        assert!(is_filled(&download(&tools, &received), 1));
        tx.set_timeout(SHORT);
        tx.send(&tools.stream, &too_big).unwrap();
        fails!(tx.synchronize(), TimedOut, "/c`", "the ring is full");
        say("done");
        pause();
        std::process::exit(0);
    });
    let mut sides = ["creates", "opens"].map(|which| side.start_with(which, &[("CUDA_DEVICE_MAX_CONNECTIONS", "1")]));
    sides.iter_mut().for_each(|side| _ = side.hear());
    sides.into_iter().for_each(Peer::finish);
}

#[test]
#[ignore = "needs a GPU"]
fn two_hundred_cycles_leave_no_gpu_memory_descriptor_or_mapping() {
    let scene = Scene::new();
    scene.alone(|| {
        let tools = tools();
        let mut buffer = tools.alloc(100).unwrap();
        let mut cycle = |number: usize| {
            let spec = [on_gpu(), on_gpu().handles(Handles::Ipc), small()][number % 3];
            let (mut tx, mut rx) = stream_ends(&tools, spec.slot_bytes(1 << 20), [Wait::Spin, Wait::Park][number % 2]);
            tx.send(&tools.stream, &buffer).and_then(|()| rx.recv_into(&tools.stream, &mut buffer)).unwrap();
            drop((tx, rx));
            (
                std::fs::read_dir("/proc/self/fd").unwrap().count(),
                ring_resources().1,
                warpring::bindings::mapped_gpu_bytes(),
            )
        };
        let baseline = (0..6).map(&mut cycle).last().unwrap();
        assert_eq!((6..204).map(cycle).last().unwrap(), (baseline.0, 0, baseline.2));
    });
}
