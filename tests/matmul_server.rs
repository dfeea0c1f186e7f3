//! The `matmul_server` example, on the CPU.

#[path = "common/example.rs"]
mod example;

fn run(arguments: &[&str]) -> (bool, String) {
    example::run(example::example("matmul_server").args(["--cpu", "--rounds", "1"]).args(arguments))
}

#[test]
fn the_tour_passes_over_both_transports_and_every_route_is_timed() {
    let (succeeded, output) = run(&["--width", "100"]);
    assert!(succeeded, "{output}");
    assert!(output.contains("uses the CPU") && output.contains("Every product matched"), "{output}");
    for on_each_transport in ["7 hits, 11 misses, 7 evictions", "requests are refused", "the stalled clients go on"] {
        assert_eq!(output.matches(on_each_transport).count(), 2, "{output}");
    }
    for route in ["ring", "tcp", "tcp-polling"] {
        assert!(output.lines().any(|line| line.split_whitespace().next() == Some(route)), "{output}");
    }
}

#[test]
fn one_wrong_value_fails_the_run() {
    let (succeeded, output) = run(&["--inject-fault"]);
    assert!(!succeeded && output.contains("mismatch at value"), "{output}");
    assert!(!output.contains("Every product matched"), "{output}");
}

#[test]
fn a_weight_past_the_limit_is_refused_before_anything_starts() {
    let (succeeded, output) = run(&["--width", "16385"]);
    assert!(!succeeded && output.contains("--width") && !output.contains("The server uses"), "{output}");
}
