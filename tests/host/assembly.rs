//! Arrays that are filled from shards. python/tests/test_assemble.py has the random layouts.

use warpring::{Assembly, Consumer, DType, Header, Producer, Shard, Value};

use crate::common::*;
use crate::fails;

fn rings() -> (Vec<Producer>, Vec<Consumer>) {
    (0..2).map(|_| ends(&Scene::new().name("r"), small())).unzip()
}

/// Row `at` of `[[0, 1, 2, 3], [4, 5, 6, 7]]`.
fn share_row(tx: &mut Producer, at: usize) {
    let row = [0.0f32, 1.0, 2.0, 3.0].map(|value| value + 4.0 * at as f32);
    let value = Value::Map(vec![(Value::Text("w".into()), Value::Shard(0, Shard::new(&[at, 0], &[2, 4])))]);
    tx.share_value(&value, &[(Header::tensor(DType::F32, &[1, 4]).unwrap(), bytemuck::cast_slice(&row))], LONG)
        .unwrap();
}

#[test]
fn a_view_is_filled_and_cast_once_the_messages_cover_it() {
    let ((mut senders, mut receivers), mut fused) = (rings(), [-1.0f64; 6]);
    let (mut assembly, columns) = (Assembly::new().cast(true), Header::tensor(DType::F64, &[2, 2]).unwrap());
    assembly.add_view("w", &columns, Some(&Shard::new(&[0, 2], &[2, 4])), (0, 8), &[24, 8]).unwrap();
    senders.iter_mut().for_each(|tx| share_row(tx, 0));
    let found = assembly.fill(&mut receivers, &mut [bytemuck::cast_slice_mut(&mut fused)], LONG);
    fails!(found, Disagreement, "at target['w']: no message has [1:2, 2:4] of [2, 4]");
    assert_eq!((fused, receivers[1].recv_value(LONG).unwrap().1.len()), ([-1.0; 6], 1));
    share_row(&mut senders[1], 1);
    assembly.fill(&mut receivers, &mut [bytemuck::cast_slice_mut(&mut fused)], LONG).unwrap();
    assert_eq!(fused, [-1.0, 2.0, 3.0, -1.0, 6.0, 7.0]);
}

#[test]
fn a_view_that_leaves_its_buffer_is_refused() {
    let ((_senders, mut receivers), whole) = (rings(), Header::tensor(DType::F32, &[2, 4]).unwrap());
    for (place, strides) in [((0, 4), [16, 4]), ((0, 0), [20, 4]), ((0, 12), [-16, 4]), ((1, 0), [16, 4])] {
        let mut assembly = Assembly::new();
        assembly.add_view("w", &whole, None, place, &strides).unwrap();
        fails!(assembly.fill(&mut receivers, &mut [&mut [0; 32]], LONG), Invalid, "does not lie in buffer");
    }
    fails!(
        Assembly::new().add("w", &whole, Some(&Shard::new(&[1, 0], &[2, 4])), 0),
        Invalid,
        "does not lie in a whole"
    );
}
