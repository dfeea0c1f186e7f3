//! Stream ends in one process, so that compute-sanitizer can follow them. No wait here needs a kernel
//! that is launched after it, since the sanitizer runs kernels one at a time.

use std::time::Duration;

use cudarc::driver::CudaSlice;
use warpring::{DType, Header, Source, Target};

use super::*;

#[test]
#[ignore = "needs a GPU"]
fn any_length_at_any_alignment_arrives_and_no_guard_byte_is_touched() {
    let tools = tools();
    let (data, guards) = (upload(&tools, 300_000, 1), vec![0xee; 300_000]);
    let (expected, mut target) = (download(&tools, &data), tools.alloc(300_000).unwrap());
    for (slots, slot_bytes) in [(64, 4800), (32, 16384), (2, 1 << 20)] {
        let (mut tx, mut rx) = stream_ends(&tools, on_gpu().slots(slots).slot_bytes(slot_bytes), Wait::Spin);
        for length in [0, 1, 13, 16, 17, 4096, 16384, 65536, 70_001, 262_144] {
            for (from, to) in [(0, 0), (16, 32), (1, 1), (0, 4), (2, 8), (7, 0), (3, 9)] {
                tools.stream.memcpy_htod(&guards, &mut target).unwrap();
                tx.send(&tools.stream, &data.slice(from..from + length)).unwrap();
                rx.recv_into(&tools.stream, &mut target.slice_mut(to..to + length)).unwrap();
                let wanted = [&guards[..to], &expected[from..from + length], &guards[to + length..]].concat();
                assert!(
                    download(&tools, &target) == wanted,
                    "{length} bytes from {from} to {to} in slots of {slot_bytes}"
                );
            }
        }
        rx.synchronize().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_long_message_arrives_whole_when_every_team_moves_several_pieces() {
    let tools = tools();
    let header = Header::tensor(DType::U8, &[3, 1_000_003]).unwrap();
    for (slots, slot_bytes) in [(1024, 4800), (256, 16384), (64, 65536), (1, 4 << 20)] {
        for wait in [Wait::Spin, Wait::Park] {
            let (tx, rx) = ends(&Scene::new().name("r"), on_gpu().slots(slots).slot_bytes(slot_bytes));
            let mut tx = tx.for_streams_with(&tools.gpu, options(wait).blocks(3)).unwrap();
            let mut rx = rx.for_streams_with(&tools.gpu, options(wait).blocks(5)).unwrap();
            // The later ones wrap round the ring.
            for seed in 0..3 {
                let mut buffer = tools.alloc(header.len()).unwrap();
                tx.send_with(&tools.stream, &header, &[&upload(&tools, header.len(), seed)]).unwrap();
                rx.recv_with(&tools.stream, &header, &mut [&mut buffer]).unwrap();
                rx.synchronize().unwrap();
                assert!(is_filled(&download(&tools, &buffer), seed), "{wait:?}, slots of {slot_bytes}");
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_whole_model_is_one_message() {
    let tools = tools();
    let lengths: Vec<_> =
        (0..500).map(|index| [0, 1, 4096, 777, 70_000][index % 5] + index / 5 * (index % 5)).collect();
    let (total, weights) = (lengths.iter().sum(), upload(&tools, 8 << 20, 1));
    let header = Header::bytes(total);
    for (wait, slot_bytes) in [(Wait::Spin, 16384), (Wait::Park, 1 << 20)] {
        let (mut tx, mut rx) = stream_ends(&tools, RingSpec::new().gpu(0).slot_bytes(slot_bytes), wait);
        let cuts = lengths.iter().scan(0, |at, length| Some(std::mem::replace(at, *at + length)..*at));
        let views: Vec<_> = cuts.map(|cut| weights.slice(cut)).collect();
        tx.send_with(&tools.stream, &header, &views.iter().map(|view| view as &dyn Source).collect::<Vec<_>>())
            .unwrap();
        let mut replica: Vec<_> =
            lengths.iter().rev().filter(|&&length| length > 0).map(|&length| tools.alloc(length).unwrap()).collect();
        rx.recv_with(
            &tools.stream,
            &header,
            &mut replica.iter_mut().map(|part| part as &mut dyn Target).collect::<Vec<_>>(),
        )
        .unwrap();
        rx.synchronize().unwrap();
        assert!(replica.iter().flat_map(|part| download(&tools, part)).eq(filled(total, 1)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_dtype_travels_with_its_shape_and_peek_gives_it_first() {
    use DType::*;
    let tools = tools();
    let (mut tx, mut rx) = stream_ends(&tools, on_gpu(), Wait::Spin);
    fails!(rx.peek(&tools.stream, SHORT), TimedOut, "producer");
    for (tag, dtype) in (0..).zip([F64, F32, F16, BF16, F8E4M3, F8E5M2, I8, I16, I32, I64, U8, U16, U32, U64, Bool]) {
        let header = Header::tensor(dtype, &[3, 1, 4, 5][..tag as usize % 5]).unwrap().with_tag(tag);
        tx.send_with(&tools.stream, &header, &[&upload(&tools, header.len(), tag)]).unwrap();
        assert_eq!(rx.peek(&tools.stream, LONG).unwrap(), header);
        let mut buffer = tools.alloc(header.len()).unwrap();
        rx.recv_with(&tools.stream, &header, &mut [&mut buffer]).unwrap();
        assert!(is_filled(&download(&tools, &buffer), tag));
    }
    rx.synchronize().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn a_mismatch_describes_both_sides_and_says_which_message() {
    let tools = tools();
    let (sent, floats) = (Header::tensor(DType::F32, &[2, 50]).unwrap(), tools.stream.alloc_zeros::<f32>(100).unwrap());
    let wrong = [
        Header::elements(DType::I32, 100).unwrap(),
        Header::tensor(DType::F32, &[50, 2]).unwrap(),
        sent.with_tag(1),
        Header::bytes(96),
        Header::bytes(416),
    ];
    for expected in wrong {
        let (mut tx, mut rx) = stream_ends(&tools, on_gpu(), Wait::Spin);
        (0..2).for_each(|_| tx.send_with(&tools.stream, &sent, &[&floats]).unwrap());
        let mut buffer: CudaSlice<u8> = tools.stream.clone_htod(&[0xee; 500]).unwrap();
        rx.recv_into(&tools.stream, &mut tools.stream.alloc_zeros::<f32>(100).unwrap()).unwrap();
        rx.recv_with(&tools.stream, &expected, &mut [&mut buffer.slice_mut(..expected.len())]).unwrap();
        fails!(rx.synchronize(), Mismatch, format!("expected {expected}"), sent);
        fails!(rx.recv_into(&tools.stream, &mut buffer), Mismatch);
        assert_eq!(rx.first_failed_message(), Some(1));
        assert!(download(&tools, &buffer)[expected.len()..].iter().all(|&byte| byte == 0xee));
        fails!(tx.send(&tools.stream, &floats), PeerDied, "gave up");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn slots_are_written_and_read_in_place() {
    let tools = tools();
    for (spec, wait) in [(on_gpu(), Wait::Spin), (on_gpu(), Wait::Park), (small(), Wait::Spin)] {
        let (mut tx, mut rx) = stream_ends(&tools, spec, wait);
        fails!(tx.reserve(&tools.stream, 257), Invalid, "one slot");
        drop(tx.reserve(&tools.stream, 100).unwrap());
        for (seed, length) in (0..).zip([256, 8, 100, 0, 8, 256, 9, 8, 31]) {
            if length == 8 {
                // A packet has no slot data until it is borrowed.
                tx.send(&tools.stream, &upload(&tools, length, seed)).unwrap();
            } else {
                let slot = tx.reserve(&tools.stream, length).unwrap();
                // SAFETY: the slot has that length.
                unsafe { tools.fill(slot.address(), length, seed) }.unwrap();
                slot.publish().unwrap();
            }
            let slot = rx.borrow(&tools.stream, length).unwrap();
            // SAFETY: the slot has that length.
            unsafe { tools.check(slot.address(), length, seed) }.unwrap();
        }
        rx.synchronize().unwrap();
        tools.verdict().unwrap();
        tx.flush(LONG).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_stream_skips_to_the_newest_message() {
    let tools = tools();
    let (mut tx, mut rx) = stream_ends(&tools, on_gpu().slots(8), Wait::Spin);
    (0..)
        .zip([8, 600, 100, 300])
        .for_each(|(seed, length)| tx.send(&tools.stream, &upload(&tools, length, seed)).unwrap());
    tx.synchronize().unwrap();
    assert_eq!(rx.skip_to_newest(&tools.stream).unwrap(), 3);
    let mut newest = tools.alloc(300).unwrap();
    rx.recv_into(&tools.stream, &mut newest).unwrap();
    assert!(is_filled(&download(&tools, &newest), 3));
    tx.flush(LONG).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn a_timeout_is_final_names_the_message_and_leaves_cuda_usable() {
    let tools = tools();
    for wait in [Wait::Spin, Wait::Park] {
        let (mut tx, mut rx) = posting_ahead(&tools, on_gpu(), wait);
        let mut buffer = upload(&tools, 700, 1);
        rx.set_timeout(SHORT);
        tx.send(&tools.stream, &buffer).unwrap();
        (0..4).for_each(|_| _ = rx.recv_into(&tools.stream, &mut buffer));
        fails!(rx.synchronize(), TimedOut, "30ms", "message 1 from the producer (pid", "first launch");
        assert!(is_filled(&download(&tools, &buffer), 1));

        let (mut tx, _rx) = stream_ends(&tools, on_gpu(), wait);
        tx.set_timeout(SHORT);
        (0..4).for_each(|_| _ = tx.send(&tools.stream, &buffer));
        fails!(tx.synchronize(), TimedOut, "message 1: the ring is full", "the consumer (pid");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_send_queued_behind_a_failed_one_writes_nothing() {
    let tools = tools();
    let (tx, mut rx) = ends(&Scene::new().name("r"), on_gpu());
    let mut tx = streaming(tx, &tools, Wait::Spin);
    tx.set_timeout(SHORT);
    // The fourth has room for one of its two slots, and the fifth finds that slot's credit cached.
    let messages: Vec<_> =
        (0..).zip([100, 100, 100, 500, 100]).map(|(seed, length)| upload(&tools, length, seed)).collect();
    messages.iter().for_each(|message| _ = tx.send(&tools.stream, message));
    fails!(tx.synchronize(), TimedOut, "message 3");
    (0..3).for_each(|seed| assert_eq!(*rx.recv(LONG).unwrap(), filled(100, seed)));
    assert_eq!(rx.peek(LONG).unwrap().len(), 500);
    fails!(rx.recv(LONG), PeerDied);
}

#[test]
#[ignore = "needs a GPU"]
fn a_parked_broadcast_with_no_consumer_never_waits() {
    let (tools, scene) = (tools(), Scene::lasting(LONG));
    let tx = Producer::create(&scene.name("b"), on_gpu().slots(64).slot_bytes(16384).broadcast()).unwrap();
    let (mut tx, message) = (streaming(tx, &tools, Wait::Park), upload(&tools, 1_000_000, 1));
    tx.set_timeout(LONG * 2);
    (0..50).for_each(|_| tx.send(&tools.stream, &message).unwrap());
    tx.synchronize().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn a_write_behind_a_failed_reservation_is_never_taken_for_the_old_message() {
    let tools = tools();
    for (spec, is_on_host) in [(small(), true), (on_gpu(), false)] {
        let (tx, mut rx) = ends(&Scene::new().name("r"), spec.slots(1));
        let mut tx = streaming(tx, &tools, Wait::Spin);
        tx.set_timeout(Duration::from_millis(5));
        tx.send(&tools.stream, &upload(&tools, 200, 1)).unwrap();
        if is_on_host {
            // A CPU may be reading the slot, so the caller never gets it.
            let lease = rx.borrow(LONG).unwrap();
            fails!(tx.reserve(&tools.stream, 200), TimedOut);
            assert!(is_filled(&lease, 1));
            lease.release().unwrap();
            continue;
        }
        let slot = tx.reserve(&tools.stream, 200).unwrap();
        // SAFETY: the slot has that length.
        unsafe { tools.fill(slot.address(), 200, 2) }.unwrap();
        _ = slot.publish();
        fails!(tx.synchronize(), TimedOut);
        fails!(rx.borrow(LONG), PeerDied);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bad_arguments_are_refused_and_the_end_goes_on() {
    let (tools, scene) = (tools(), Scene::new());
    let with_blocks = |blocks| {
        Producer::create(&scene.name("r"), on_gpu())
            .unwrap()
            .for_streams_with(&tools.gpu, StreamOptions::new().blocks(blocks))
    };
    fails!(with_blocks(0), Invalid, "from 1 to");
    fails!(with_blocks(100_000), Invalid, "not 100000");
    fails!(Producer::create(&scene.name("r"), on_gpu().slots(256).slot_bytes(1 << 30)), OutOfMemory, "GPU memory");
    let (mut tx, mut rx) = stream_ends(&tools, on_gpu(), Wait::Spin);
    let mut buffer = upload(&tools, 100, 1);
    fails!(tx.send_with(&tools.stream, &Header::bytes(99), &[&buffer]), Invalid, "99 bytes");
    // SAFETY: the toolbox outlives the ends.
    fails!(tx.send(&unsafe { tools.raw_stream() }, &buffer), Invalid, "cudarc stream");
    tx.send(&tools.stream, &buffer)
        .and_then(|()| rx.recv_into(&tools.stream, &mut buffer))
        .and_then(|()| rx.synchronize())
        .unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn waiting_for_room_counts_queued_sends_and_its_timeout_is_not_final() {
    let tools = tools();
    let (stream, mut data) = (&tools.stream, upload(&tools, 600, 1));
    for spec in [small(), on_gpu()] {
        let (mut tx, mut rx) = stream_ends(&tools, spec, Wait::Spin);
        fails!(tx.wait_for_room(stream, 1025, LONG), Invalid, "larger than the ring");
        tx.send(stream, &data).and_then(|()| tx.wait_for_room(stream, 256, LONG)).unwrap();
        fails!(tx.wait_for_room(stream, 257, SHORT), TimedOut, "the ring is full");
        rx.recv_into(stream, &mut data).and_then(|()| tx.wait_for_room(stream, 1024, LONG)).unwrap();
        tx.synchronize().and(rx.synchronize()).unwrap();
    }
}
