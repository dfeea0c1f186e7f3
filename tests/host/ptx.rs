//! loom knows no GPU scopes, so each edge's ordering and scope is checked in the PTX that ships.

use std::collections::BTreeSet;

const PTX: [&str; 3] = [
    include_str!("../../cuda/ptx/stream.ptx"),
    include_str!("../../cuda/ptx/tools.ptx"),
    include_str!("../../cuda/ptx/group.ptx"),
];
/// `detail::Edge` in cuda/warpring/atomics.cuh.
const EDGES: [&str; 8] = ["", "FILLED", "DRAINED", "CLOSED", "GONE", "WAKE", "SEATED", "UNSEATED"];

const WAITS: [&str; 4] = ["GONE ld.acquire.sys", "CLOSED ld.acquire.sys", "CLOSED st.release.sys", "WAKE fence.sc.sys"];
const TAKES_CREDIT: [&str; 3] = ["DRAINED ld.acquire.sys", "SEATED fence.sc.sys", "UNSEATED ld.acquire.sys"];
const PUBLISHES: [&str; 2] = ["FILLED st.release.sys", "WAKE fence.sc.sys"];
const READS: [&str; 1] = ["FILLED ld.acquire.sys"];
const RELEASES: [&str; 2] = ["DRAINED st.release.sys", "WAKE fence.sc.sys"];

/// Without their slow paths, which are functions between the kernels.
fn kernels(ptx: &str) -> impl Iterator<Item = (&str, &str)> {
    ptx.split(".entry ").skip(1).map(|kernel| kernel.split(".func").next().unwrap().split_once('(').unwrap())
}

/// Such as `FILLED st.release.sys`, for each instruction that is marked as an edge.
fn edges_in(body: &str) -> BTreeSet<String> {
    let marked = body.lines().filter_map(|line| line.split_once("// edge ")).filter(|(_, edge)| *edge != "0");
    let describe = |(instruction, edge): (&str, &str)| {
        let operation: Vec<_> = instruction.trim().split(['.', ';']).take(3).collect();
        format!("{} {}", EDGES[edge.parse::<usize>().unwrap()], operation.join("."))
    };
    marked.map(describe).collect()
}

#[test]
fn every_kernel_has_its_edges_at_system_scope_and_no_others() {
    let sends = [&WAITS[..], &TAKES_CREDIT, &PUBLISHES].concat();
    let receives = [&WAITS[..], &READS, &RELEASES].concat();
    let mut checked = 0;
    for (name, body) in PTX[..2].iter().copied().flat_map(kernels) {
        let expected = match name.trim_start_matches("warpring_") {
            "send" | "send_lean" | "send_small" | "send_one" | "gather" => sends.clone(),
            "recv" | "recv_lean" | "recv_small" | "recv_one" | "scatter" => receives.clone(),
            "batch" | "ping_word" | "echo_word" | "ping_bytes" | "echo_bytes" => [&sends[..], &receives].concat(),
            "reserve" => [&WAITS[..], &TAKES_CREDIT].concat(),
            "publish" => [&PUBLISHES[..], &[TAKES_CREDIT[0], TAKES_CREDIT[2]]].concat(),
            "borrow" => [&WAITS[..], &READS].concat(),
            "release" => [&RELEASES[..], &READS, &WAITS[2..]].concat(),
            "leave" => WAITS[2..].to_vec(),
            "relay" | "nothing" | "copy" | "copy_boxes" | "fill" | "check" => Vec::new(),
            _ => panic!("say which edges `{name}` has"),
        };
        assert_eq!(edges_in(body), expected.into_iter().map(String::from).collect(), "in {name}");
        checked += 1;
    }
    assert_eq!(checked, 26);
}

#[test]
fn nothing_reads_through_the_non_coherent_cache() {
    assert!(PTX.iter().all(|ptx| !ptx.contains("ld.global.nc")));
}

#[test]
fn only_kernels_with_an_output_can_hold_their_stream_which_alone_can_trap() {
    let has_output = |name: &str| {
        let of_experts = ["_join_tiles", "_dispatch_", "_combine_"];
        ["_recv", "_scatter", "_borrow", "_release", "_batch", "_group_"]
            .iter()
            .chain(&of_experts)
            .any(|part| name.contains(part))
    };
    for (name, body) in kernels(PTX[0]).chain(kernels(PTX[2])) {
        assert_eq!(body.contains("trap;"), has_output(name), "{name}");
    }
    assert!(!PTX[1].contains("trap;"));
}

#[test]
fn pipelined_collectives_stamp_and_wait_at_system_scope_and_low_latency_ones_have_no_fence() {
    let edges = |groups: &[&[&str]]| groups.concat().into_iter().map(String::from).collect::<BTreeSet<_>>();
    let mut fenced = 0;
    for (name, body) in kernels(PTX[2]) {
        let is_fenced = ["_pipelined_", "_direct_", "_copied_", "_pieces"].iter().any(|part| name.contains(part));
        assert_eq!(edges_in(body), if is_fenced { edges(&[&PUBLISHES, &READS]) } else { edges(&[]) }, "{name}");
        let polls_words = ["st.relaxed.sys.global.v2", "ld.relaxed.sys.global.v2"].iter().all(|way| body.contains(way));
        assert!(polls_words || !name.contains("_low_latency"), "{name}");
        fenced += usize::from(is_fenced);
    }
    assert_eq!(fenced, 16);
    assert_eq!(edges_in(PTX[2]), edges(&[&WAITS, &PUBLISHES, &READS]));
}
