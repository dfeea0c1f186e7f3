//! Messages of many parts on streams, and the previews through which a CPU sees them.

use warpring::internals::{gpu_reads, launches};
use warpring::{DType, Header, Source, Value};

use super::*;

type Failure = Box<dyn std::error::Error>;

#[test]
#[ignore = "needs a GPU"]
fn any_number_of_arrays_takes_one_launch_on_each_side() {
    let tools = tools();
    for wait in [Wait::Spin, Wait::Park] {
        let (mut tx, mut rx) = stream_ends(&tools, RingSpec::new().gpu(0), wait);
        for count in [2, 80, 81, 3000] {
            let source = upload(&tools, 100 * count, count as u64);
            let views: Vec<_> = (0..count).map(|at| source.slice(100 * at + at % 7..100 * at + 7 + at % 90)).collect();
            let arrays: Vec<_> = views.iter().map(|view| (Header::bytes(view.len()), view as &dyn Source)).collect();
            let (value, before) = (Value::List((0..count).map(Value::Array).collect()), launches());
            tx.send_value(&tools.stream, &value, &arrays).unwrap();
            let allocate = |header: &Header| Ok::<_, Failure>(tools.stream.alloc_zeros::<u8>(header.len())?);
            let (got, filled) = rx.recv_value(&tools.stream, LONG, allocate).unwrap();
            assert_eq!((got, launches() - before), (value, 2));
            for (view, (_, array)) in views.iter().zip(&filled) {
                assert_eq!(download(&tools, array), tools.stream.clone_dtoh(view).unwrap());
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_consumer_that_has_peeked_once_reads_nothing_more_from_the_gpu() {
    let tools = tools();
    for wait in [Wait::Spin, Wait::Park] {
        let (mut tx, mut rx) = stream_ends(&tools, RingSpec::new().gpu(0).slots(8), wait);
        fails!(rx.peek(&tools.stream, SHORT), TimedOut);
        let before = gpu_reads();
        for (step, len) in [8, 4096, 100_001, 16, 16 << 10].into_iter().cycle().take(40).enumerate() {
            let (source, mut target) = (upload(&tools, len, step as u64), upload(&tools, len, 99));
            let header = Header::tensor(DType::U8, &[1, len]).unwrap().with_tag(step as u64);
            let header = if step % 2 == 0 { header } else { Header::bytes(len) };
            tx.send_with(&tools.stream, &header, &[&source]).unwrap();
            assert_eq!(rx.peek(&tools.stream, LONG).unwrap(), header);
            rx.recv_into(&tools.stream, &mut target).unwrap();
            assert_eq!(download(&tools, &target), filled(len, step as u64));
        }
        let value = Value::Map(vec![(Value::Text("step".into()), Value::Int(3))]);
        tx.send_value(&tools.stream, &value, &[]).unwrap();
        let no_array = |_: &Header| Err::<CudaSlice<u8>, Failure>("it has no arrays".into());
        assert_eq!(rx.recv_value(&tools.stream, LONG, no_array).unwrap().0, value);
        fails!(rx.peek(&tools.stream, SHORT), TimedOut);
        assert_eq!(gpu_reads(), before);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_from_before_the_first_peek_is_still_seen() {
    let tools = tools();
    let (mut tx, mut rx) = stream_ends(&tools, on_gpu(), Wait::Spin);
    let (source, mut target) = (upload(&tools, 40, 1), upload(&tools, 40, 2));
    // SAFETY: both outlive the graph, which runs on that stream.
    let (stream, raw) = unsafe { (tools.raw_stream(), warpring::RawBuffer::new(tools.address(&source), 40)) };
    let graph = tools.capture(|| Ok(tx.send(&stream, &raw)?)).unwrap();
    for step in 0..6 {
        fails!(rx.peek(&tools.stream, SHORT), TimedOut);
        if step % 2 == 0 {
            tx.send(&stream, &raw).unwrap()
        } else {
            graph.launch().unwrap()
        }
        assert_eq!(rx.peek(&tools.stream, LONG).unwrap().len(), 40);
        rx.recv_into(&tools.stream, &mut target).unwrap();
    }
    assert_eq!(download(&tools, &target), filled(40, 1));
}
