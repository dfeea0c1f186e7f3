//! What becomes of the work behind a receive that fails.

use std::time::Duration;

use warpring::{Consumer, RawBuffer};

use super::*;

#[test]
#[ignore = "needs a GPU"]
fn the_work_behind_a_failed_receive_waits_for_a_check_a_wait_or_a_drop() {
    let tools = tools();
    for (wait, len, way) in [(Wait::Spin, 8, 0), (Wait::Spin, 256, 1), (Wait::Park, 5000, 2), (Wait::Park, 8, 1)] {
        let ((tx, mut rx), mut target) = (posting_ahead(&tools, on_gpu(), wait), tools.alloc(len).unwrap());
        drop(tx);
        rx.recv_into(&tools.stream, &mut target).unwrap();
        let behind = tools.stream.record_event(None).unwrap();
        eventually("the receive fails", || rx.first_failed_message().is_some());
        std::thread::sleep(SHORT);
        assert!(!behind.is_complete());
        match way {
            0 => fails!(rx.check(), Closed),
            1 => fails!(rx.synchronize(), Closed),
            _ => drop(rx),
        }
        behind.synchronize().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_loop_ends_at_the_receive_after_its_last_message_and_a_timeout_may_be_repeated() {
    let scene = Scene::new();
    let ways = || [on_gpu(), small()].into_iter().flat_map(|spec| Drive::ALL.map(|drive| (spec, drive))).enumerate();
    let producer = scene.role(|_| {
        let tools = tools();
        for (ring, (spec, drive)) in ways() {
            let tx = Producer::create(&scene.name(&ring.to_string()), spec).unwrap();
            let mut tx = AnyProducer::new(tx, drive, Some(&tools), LONG).unwrap();
            pause();
            (0..20).for_each(|seed| tx.send(&filled(300, seed), 0).unwrap());
            // By now the consumer waits, or has queued its next receive.
            std::thread::sleep(SHORT * (ring % 2) as u32);
            tx.close(LONG).unwrap();
        }
    });
    let (mut producer, tools) = (producer.start(""), tools());
    let mut buffer = tools.alloc(300).unwrap();
    for (ring, _) in ways() {
        let mut rx = Consumer::open(&scene.name(&ring.to_string()), LONG).unwrap().for_streams(&tools.gpu).unwrap();
        rx.set_timeout(SHORT);
        fails!(rx.recv_into(&tools.stream, &mut buffer), TimedOut);
        rx.set_timeout(LONG);
        producer.nudge();
        for seed in 0..20 {
            rx.recv_into(&tools.stream, &mut buffer).unwrap();
            // SAFETY: the buffer has that length.
            unsafe { tools.check(tools.address(&buffer), 300, seed) }.unwrap();
        }
        fails!(rx.recv_into(&tools.stream, &mut buffer), Closed);
        rx.synchronize().unwrap();
        tools.verdict().unwrap();
    }
    producer.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn a_loop_s_ending_reads_the_same_whether_or_not_its_last_receive_was_queued() {
    let tools = tools();
    let mut buffer = tools.alloc(8).unwrap();
    for (gap, aborts) in [20, 2000].into_iter().flat_map(|us| [false, true].map(|it| (Duration::from_micros(us), it))) {
        let (mut tx, rx) = ends(&Scene::new().name("r"), small().slots(256));
        let (mut rx, mut received) = (rx.for_streams(&tools.gpu).unwrap(), 0);
        let producer = std::thread::spawn(move || {
            for number in 0..100u64 {
                let started = std::time::Instant::now();
                while started.elapsed() < gap {}
                tx.send(&number.to_le_bytes(), LONG).unwrap();
            }
            std::thread::sleep(SHORT);
            if aborts { tx.abort() } else { tx.close(LONG).unwrap() }
        });
        while rx.recv_into(&tools.stream, &mut buffer).is_ok() {
            received += 1;
        }
        if aborts {
            fails!(rx.synchronize(), PeerDied)
        } else {
            rx.synchronize().unwrap()
        }
        assert_eq!((received, tools.stream.clone_dtoh(&buffer).unwrap()[0]), (100, 99));
        producer.join().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_send_behind_a_failed_receive_sends_nothing_and_a_later_one_goes() {
    let tools = tools();
    for (len, is_replayed) in [(8, false), (256, false), (700, false), (256, true)] {
        let (scene, (source, mut rx)) = (Scene::new(), stream_ends(&tools, on_gpu(), Wait::Spin));
        let [(mut tx, mut sink), (mut later, mut other)] = ["out", "later"].map(|name| {
            let (tx, rx) = ends(&scene.name(name), on_gpu());
            (streaming(tx, &tools, Wait::Spin), rx)
        });
        let stale = upload(&tools, len, 1);
        // SAFETY: both outlive the ends, and the graph runs on that stream.
        let (stream, mut raw) = unsafe { (tools.raw_stream(), RawBuffer::new(tools.address(&stale), len)) };
        rx.set_post_ahead(!is_replayed);
        let mut relay = || Ok(rx.recv_into(&stream, &mut raw).and_then(|()| tx.send(&stream, &raw))?);
        let graph = if is_replayed { Some(tools.capture(relay).unwrap()) } else { relay().map(|()| None).unwrap() };
        graph.iter().for_each(|graph| graph.launch().unwrap());
        if is_replayed {
            drop(source)
        } else {
            source.abort()
        }
        eventually("the receive fails", || rx.first_failed_message().is_some());
        std::thread::sleep(SHORT);
        fails!(rx.check(), PeerDied);
        tools.stream.synchronize().unwrap();
        fails!(tx.check(), PeerDied, "behind a call that failed");
        fails!(sink.recv(LONG), PeerDied);
        later.send(&stream, &raw).and_then(|()| later.synchronize()).unwrap();
        assert!(is_filled(&other.recv(LONG).unwrap(), 1));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_wait_on_one_end_reports_another_that_holds_its_stream() {
    let tools = tools();
    let ((source, mut rx), (mut tx, _sink)) =
        (posting_ahead(&tools, on_gpu(), Wait::Spin), stream_ends(&tools, on_gpu(), Wait::Spin));
    let mut buffer = tools.alloc(100).unwrap();
    rx.recv_into(&tools.stream, &mut buffer).and_then(|()| tx.send(&tools.stream, &buffer)).unwrap();
    source.abort();
    fails!(tx.synchronize(), PeerDied, "the producer", "gave up");
    tools.stream.synchronize().unwrap();
}
