//! Each race holds as shipped. Each edge, weakened alone, breaks one of them.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::time::Duration;

use loom::thread::{JoinHandle, spawn};

use super::{Model, Weakness, explore};
use crate::layout::{End, STATE_CLOSED};
use crate::protocol::*;

const NEVER: Duration = Duration::MAX;

/// Message `number` says so in every byte.
fn payload(number: usize, length: usize) -> Vec<u8> {
    vec![number as u8 + 1; length]
}

fn in_thread(ring: &Arc<Model>, work: impl FnOnce(&Model) + 'static) -> JoinHandle<()> {
    let ring = ring.clone();
    spawn(move || work(&ring))
}

/// As one batch: it wakes the other side only when it has to wait, so few fences lend it their order.
fn send_all(ring: &Model, lengths: &[usize]) {
    let mut writer = Writer::new(0);
    for (number, &length) in lengths.iter().enumerate() {
        if !writer.has_credit(ring, ring.geometry.slots_for(length).min(ring.geometry.capacity)) {
            notify(ring, End::PRODUCER);
        }
        writer.send_bytes(ring, &payload(number, length), NEVER).unwrap();
    }
}

fn recv(ring: &Model, reader: &mut Reader) -> Result<Vec<u8>, Stop> {
    let arrival = reader.wait_for_slot(ring, reader.cursor, NEVER)?;
    let mut message = vec![0; reader.header(ring, &arrival)?.len()];
    reader.recv(ring, &arrival, message.len(), [crate::protocol::Run::Bytes(&mut message[..])], NEVER)?;
    notify(ring, reader.end);
    Ok(message)
}

fn reader() -> Reader {
    Reader { end: End::CONSUMER, cursor: 0 }
}

fn stream(capacity: u64, lengths: &'static [usize], weakness: Weakness) {
    explore(capacity, false, weakness, move |ring| {
        let producer = in_thread(&ring, move |ring| {
            send_all(ring, lengths);
            notify(ring, End::PRODUCER);
        });
        let mut reader = reader();
        for (number, &length) in lengths.iter().enumerate() {
            assert_eq!(recv(&ring, &mut reader), Ok(payload(number, length)));
        }
        producer.join().unwrap();
    });
}

fn one_slot(weakness: Weakness) {
    stream(1, &[20, 20], weakness);
}

fn ending(weakness: Weakness, length: usize, closes: bool) {
    explore(2, false, weakness, move |ring| {
        let producer = in_thread(&ring, move |ring| {
            send_all(ring, &[length]);
            if closes {
                leave(ring, End::PRODUCER, STATE_CLOSED);
            }
            report_hang_up(ring, End::CONSUMER);
        });
        let mut reader = reader();
        assert_eq!(recv(&ring, &mut reader), Ok(payload(0, length)));
        assert_eq!(recv(&ring, &mut reader), Err(if closes { Stop::Closed } else { Stop::PeerDied }));
        producer.join().unwrap();
    });
}

fn close(weakness: Weakness) {
    ending(weakness, 20, true);
}

fn death(weakness: Weakness) {
    ending(weakness, 20, false);
}

/// A joiner gets whole messages with no gap, from wherever it starts to the last.
fn follow(ring: &Model, seat: u32, lengths: &[usize]) {
    set_seats(ring, 1 << seat);
    let mut reader = Reader::join(ring, End::in_seat(seat), 0, NEVER).unwrap();
    let received: Vec<_> = std::iter::from_fn(|| recv(ring, &mut reader).ok()).collect();
    assert_eq!(recv(ring, &mut reader), Err(Stop::Closed), "the joiner was overwritten");
    let sent = lengths.iter().enumerate().map(|(number, &length)| payload(number, length));
    assert_eq!(received, sent.skip(lengths.len() - received.len()).collect::<Vec<_>>());
    assert_eq!(reader.cursor, lengths.iter().map(|&length| ring.geometry.slots_for(length)).sum::<u64>());
}

fn broadcast(ring: &Arc<Model>, lengths: &'static [usize]) -> JoinHandle<()> {
    in_thread(ring, move |ring| {
        send_all(ring, lengths);
        leave(ring, End::PRODUCER, STATE_CLOSED);
    })
}

fn join_during(lengths: &'static [usize], weakness: Weakness) {
    explore(1, true, weakness, move |ring| {
        let producer = broadcast(&ring, lengths);
        follow(&ring, 0, lengths);
        producer.join().unwrap();
    });
}

fn joining(weakness: Weakness) {
    join_during(&[20, 20], weakness);
}

/// A consumer dies between reading a slot and releasing it, and perhaps another takes its seat.
fn leave_and_reclaim(weakness: Weakness, reclaims: bool) {
    explore(1, true, weakness, move |ring| {
        set_seats(&*ring, 1);
        let reader = Reader::join(&*ring, End::CONSUMER, 0, NEVER).unwrap();
        let producer = broadcast(&ring, &[20, 20]);
        reader.wait_for_slot(&*ring, 0, NEVER).unwrap();
        ring.read_payload(0, 0, &mut [0; 20]);
        set_seats(&*ring, 0);
        if reclaims {
            follow(&ring, 0, &[20, 20]);
        }
        producer.join().unwrap();
    });
}

fn leaving(weakness: Weakness) {
    leave_and_reclaim(weakness, false);
}

#[test]
fn a_full_and_then_empty_slot_loses_no_wake_up() {
    one_slot(None);
}

#[test]
fn messages_survive_the_wrap_around() {
    stream(2, &[20, 32, 17], None);
}

#[test]
fn packets_mix_with_slots_without_a_fence() {
    stream(1, &[16, 20, 0], None);
}

#[test]
fn a_message_larger_than_the_ring_arrives_whole() {
    stream(2, &[70], None);
}

#[test]
fn a_message_of_several_slots_follows_a_short_one() {
    stream(2, &[8, 40], None);
}

/// With 3 stamp bits, position 8 has position 0's stamp, and nothing between uses the last two words.
#[test]
fn a_packet_word_is_scrubbed_before_its_stamp_comes_round() {
    explore(1, false, None, |ring| {
        let (mut writer, mut reader) = (Writer::new(0), reader());
        for number in 0..8 {
            writer.send_bytes(&*ring, &payload(number, if number == 0 { 16 } else { 20 }), NEVER).unwrap();
            recv(&ring, &mut reader).unwrap();
        }
        let producer = in_thread(&ring, move |ring| {
            writer.send_bytes(ring, &payload(8, 16), NEVER).unwrap();
            notify(ring, End::PRODUCER);
        });
        let mut caught = vec![0; 16];
        let message = if reader.recv_packet(&*ring, &mut caught) { Ok(caught) } else { recv(&ring, &mut reader) };
        assert_eq!(message, Ok(payload(8, 16)));
        producer.join().unwrap();
    });
}

#[test]
fn releasing_out_of_order_frees_only_the_released_slot() {
    explore(2, false, None, |ring| {
        let producer = in_thread(&ring, |ring| {
            send_all(ring, &[20, 20, 20]);
            notify(ring, End::PRODUCER);
        });
        let reader = reader();
        for position in [1, 0, 2] {
            let mut message = vec![0; 20];
            reader.wait_for_slot(&*ring, position, NEVER).unwrap();
            ring.read_payload(position, 0, &mut message);
            assert_eq!(message, payload(position as usize, 20));
            release_slot(&*ring, End::CONSUMER, position).unwrap();
            notify(&*ring, End::CONSUMER);
        }
        producer.join().unwrap();
    });
}

#[test]
fn the_last_message_wins_over_the_close_and_the_close_over_the_exit() {
    close(None);
    ending(None, 16, true);
}

#[test]
fn the_last_message_wins_over_a_death() {
    death(None);
    ending(None, 16, false);
}

#[test]
fn a_joiner_is_never_overwritten() {
    joining(None);
}

#[test]
fn a_joiner_starts_at_a_message_boundary() {
    join_during(&[40, 20], None);
}

#[test]
fn a_consumer_that_dies_holding_a_slot_stops_gating() {
    leaving(None);
}

#[test]
fn a_reclaimed_seat_starts_afresh() {
    leave_and_reclaim(None, true);
}

/// The expected text shows that loom failed for the right reason.
macro_rules! weakened {
    ($($name:ident: $race:ident($edge:ident, $order:ident) => $failure:literal,)*) => {$(
        #[test]
        #[should_panic(expected = $failure)]
        fn $name() {
            $race(Some((Edge::$edge, $order)));
        }
    )*};
}

weakened! {
    filled_needs_its_release: one_slot(Filled, Release) => "Causality violation",
    filled_needs_its_acquire: one_slot(Filled, Acquire) => "Causality violation",
    drained_needs_its_release: one_slot(Drained, Release) => "Causality violation",
    drained_needs_its_acquire: one_slot(Drained, Acquire) => "Causality violation",
    closed_needs_its_release: close(Closed, Release) => "left: Err(Closed)",
    closed_needs_its_acquire: close(Closed, Acquire) => "left: Err(Closed)",
    gone_needs_its_release: death(Gone, Release) => "left: Err(PeerDied)",
    gone_needs_its_acquire: death(Gone, Acquire) => "left: Err(PeerDied)",
    wake_needs_the_waker_s_fence: one_slot(WakeWaker, SeqCst) => "deadlock",
    wake_needs_the_sleeper_s_fence: one_slot(WakeSleeper, SeqCst) => "deadlock",
    seated_needs_the_producer_s_fence: joining(SeatedProducer, SeqCst) => "overwritten",
    seated_needs_the_monitor_s_fence: joining(SeatedMonitor, SeqCst) => "overwritten",
    unseated_needs_its_release: leaving(Unseated, Release) => "Causality violation",
    unseated_needs_its_acquire: leaving(Unseated, Acquire) => "Causality violation",
}
