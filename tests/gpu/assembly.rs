//! Arrays on a GPU that are filled from shards.

use warpring::{Assembly, DType, Header, Shard, Value};

use super::*;

#[test]
#[ignore = "needs a GPU"]
fn rows_fill_columns_on_a_stream() {
    const SIDE: usize = 1000;
    let (tools, whole) = (tools(), filled(SIDE * SIDE, 1));
    let (mut senders, mut receivers): (Vec<_>, Vec<_>) =
        (0..2).map(|_| stream_ends(&tools, on_gpu(), Wait::Park)).unzip();
    for (at, (tx, rows)) in senders.iter_mut().zip(whole.chunks(SIDE * SIDE / 2)).enumerate() {
        let shard = Value::Shard(0, Shard::new(&[at * SIDE / 2, 0], &[SIDE, SIDE]));
        let (header, rows) =
            (Header::tensor(DType::U8, &[SIDE / 2, SIDE]).unwrap(), tools.stream.clone_htod(rows).unwrap());
        tx.share_value(&tools.stream, &Value::Map(vec![(Value::Text("w".into()), shard)]), &[(header, &rows)]).unwrap();
    }
    let (mut assembly, mut columns) = (Assembly::new(), upload(&tools, SIDE * 300, 2));
    let header = Header::tensor(DType::U8, &[SIDE, 300]).unwrap();
    assembly.add("w", &header, Some(&Shard::new(&[0, 100], &[SIDE, SIDE])), 0).unwrap();
    assembly.fill_on(&tools.stream, &mut receivers, &mut [&mut columns], LONG).unwrap();
    let expected = Vec::from_iter(whole.chunks(SIDE).flat_map(|row| &row[100..400]).copied());
    assert!(tools.stream.clone_dtoh(&columns).unwrap() == expected);
}
