//! Messages of many parts.

use proptest::prelude::*;
use warpring::internals::Tamperable;
use warpring::{DType, Header, RingSpec, Value};

use crate::common::*;
use crate::fails;

fn text(text: &str) -> Value {
    Value::Text(text.into())
}

#[test]
fn a_value_arrives_with_its_arrays_even_if_it_is_larger_than_the_ring() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), RingSpec::new().slots(4).slot_bytes(64));
    let scalars = vec![Value::None, Value::Bool(true), Value::Int(i64::MIN), Value::Float(-0.5), text("é")];
    let value = Value::Map(vec![
        (text("scalars"), Value::List(scalars)),
        (Value::Tuple(vec![Value::Int(1)]), Value::Tuple(vec![Value::Array(2), Value::Array(0), Value::Array(2)])),
    ]);
    let headers = [
        Header::bytes(3),
        Header::tensor(DType::I16, &[0, 4]).unwrap(),
        Header::tensor(DType::F32, &[5, 100]).unwrap(),
    ];
    let payloads = headers.map(|header| filled(header.len(), 1));
    let arrays: Vec<_> = headers.into_iter().zip(payloads.iter().map(Vec::as_slice)).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| tx.send_value(&value, &arrays, LONG).unwrap());
        let (got, messages) = rx.recv_value(LONG).unwrap();
        assert_eq!(got, value);
        assert_eq!(messages.iter().map(|message| (*message.header(), &**message)).collect::<Vec<_>>(), arrays);
    });
}

#[test]
fn one_array_is_a_plain_message() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), small());
    tx.send_value(&Value::Array(0), &[(Header::bytes(2), b"hi")], LONG).unwrap();
    tx.send(b"plain", LONG).unwrap();
    assert_eq!(&*rx.recv(LONG).unwrap(), b"hi");
    let (value, arrays) = rx.recv_value(LONG).unwrap();
    assert_eq!((value, &*arrays[0]), (Value::Array(0), &b"plain"[..]));
}

#[test]
fn a_value_that_cannot_go_says_why_and_sends_nothing() {
    let (mut tx, mut rx) = ends(&Scene::new().name("r"), RingSpec::new().slots(2).slot_bytes(64));
    fails!(tx.send_value(&Value::Array(0), &[], LONG), Invalid, "names array 0");
    fails!(tx.send_value(&Value::Array(0), &[(Header::bytes(2), b"abc")], LONG), Invalid, "hold 3 bytes");
    fails!(tx.send_value(&text(&"long".repeat(99)), &[], LONG), Invalid, "the ring holds 128");
    let deep = (0..501).fold(Value::None, |inner, _| Value::List(vec![inner]));
    fails!(tx.send_value(&deep, &[], LONG), Limit, "depth");
    fails!(rx.recv_value(SHORT), TimedOut);
}

/// What a receiver makes of a container whose manifest is `manifest`, followed by `rest` more bytes.
fn received(manifest: &[u8], claimed: u64, rest: usize) -> warpring::Result<Value> {
    let mut ring = Tamperable::new(RingSpec::new().slots(1).slot_bytes(4096));
    let payload = [&claimed.to_le_bytes(), manifest, &vec![0; rest]].concat();
    ring.producer.send_with(&Header::bytes(payload.len()), &[&payload], LONG).unwrap();
    // The form word, with the kind of a container.
    ring.store_in_cell(0, 6, 1 << 24);
    ring.consumer.recv_value(LONG).map(|(value, _)| value)
}

#[test]
fn a_broken_manifest_is_refused() {
    let honest = |manifest: &[u8], rest| received(manifest, manifest.len() as u64, rest);
    // With no arrays and no shared containers.
    let root = |root: &[u8], rest| honest(&[&[0x80, 0x80], root].concat(), rest);
    assert_eq!(root(&[0x81, 0x07], 0).unwrap(), Value::List(vec![Value::Int(7)]));
    fails!(received(&[0x80, 0x80, 0xf6], u64::MAX, 0), Corrupt, "longer than its message");
    fails!(root(&[0xf6], 16), Corrupt, "does not fit");
    fails!(root(&[0xc6, 0x00], 0), Corrupt, "does not have");
    fails!(root(&[0x81; 2000], 0), Corrupt, "too deeply");
    fails!(root(&[0x9b, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff], 0), Corrupt, "cannot be read");
    // One array of 2^64 - 1 floats.
    let huge = [0x81, 0, 2, 0x81, 0x1b, 255, 255, 255, 255, 255, 255, 255, 255, 0x80, 0xf6];
    fails!(honest(&huge, 9), Corrupt, "does not fit");
    fails!(root(&[0xca, 0x41, 0x01], 0), Invalid, "more than 64 bits");
    // An object with no items, and one attribute.
    fails!(root(&[0xc9, 0x83, 0x61, b'C', 0xa0, 0xa1, 0x41, b'n', 0x01], 0), Invalid, "the attribute `n`");
}

#[test]
fn shared_containers_are_copied_within_bounds() {
    // Each is a list that has the one before it so many times, and the root is the last.
    let chain = |length: u16, times: u8| {
        let name = |index: u16| [&[0xcb, 0x19][..], &index.to_be_bytes()].concat();
        let links = (1..length).flat_map(|index| [vec![0x80 + times], name(index - 1).repeat(times.into())].concat());
        let manifest =
            [&[0x80, 0x99][..], &length.to_be_bytes(), &[0x80], &Vec::from_iter(links), &name(length - 1)].concat();
        received(&manifest, manifest.len() as u64, 0)
    };
    assert_eq!(chain(2, 2).unwrap(), Value::List(vec![Value::List(Vec::new()); 2]));
    fails!(chain(60, 2), Invalid, "very many places");
    fails!(chain(600, 1), Corrupt, "too deeply");
    fails!(received(&[0x80, 0x81, 0x81, 0xcb, 0x00, 0xf6], 6, 0), Corrupt, "comes later");
}

proptest! {
    #[test]
    fn any_manifest_gives_a_value_or_a_refusal(
        manifest in prop::collection::vec(prop_oneof![0..4u8, 0x80..0x84u8, 0xa0..0xa2u8, 0xc6..0xccu8, any::<u8>()], 0..24),
    ) {
        let outcome = received(&manifest, manifest.len() as u64, 0);
        let is_answered = matches!(outcome, Ok(_) | Err(warpring::Error::Corrupt { .. } | warpring::Error::Invalid { .. }));
        prop_assert!(is_answered, "{outcome:?}");
    }
}
