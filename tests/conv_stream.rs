//! The `conv_stream` example, as two processes on host memory.

#[path = "common/example.rs"]
mod example;

fn conv_stream(arguments: &str) -> (bool, String) {
    example::run(example::example("conv_stream").args(arguments.split_whitespace()))
}

#[test]
fn it_says_where_it_runs_and_reports_the_column_bytes_saved() {
    let (succeeded, printed) = conv_stream("--cpu --messages 10");
    assert!(succeeded && printed.contains("On the CPU") && printed.contains("match the reference"), "{printed}");
    let row = printed.lines().find(|line| line.contains("column bytes")).unwrap();
    assert!(row.contains(&(9 * 32 * 32 * 32 * 2).to_string()), "{row}");
}

#[test]
fn batches_of_several_shapes_share_one_ring() {
    let (succeeded, printed) = conv_stream("--cpu --messages 10 --batch 3 --shape 16x96 --shape 48x32");
    assert!(succeeded && printed.contains("16x96") && printed.contains("48x32"), "{printed}");
}

#[test]
fn a_slot_left_from_the_last_lap_fails_the_check() {
    let (succeeded, printed) = conv_stream("--cpu --messages 10 --stale");
    assert!(!succeeded && printed.contains("implicit at 32x32 is wrong: message 9,"), "{printed}");
}

#[test]
fn sizes_that_the_kernels_cannot_take_are_refused() {
    for (arguments, reason) in [
        ("--shape 20x32", "multiple of 16"),
        ("--shape 16x40", "multiple of 32"),
        ("--shape 64", "such as 64x320"),
        ("--shape 128x160 --batch 100", "over 256 MiB"),
    ] {
        let (succeeded, printed) = conv_stream(&format!("--cpu {arguments}"));
        assert!(!succeeded && printed.contains(reason), "{printed}");
    }
}
