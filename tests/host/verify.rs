//! `warpring verify`, on host memory.

use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::cli::{command, succeeds};
use crate::common::*;

const CALLS: &str = "all-reduce all-gather reduce-scatter all-to-all broadcast reduce gather scatter barrier \
                     all-reduce-rms-norm send-recv";
const NCCL_FUNCTIONS: &str = "GetErrorString GetLastError GetUniqueId CommInitRank CommGetAsyncError CommDestroy \
                              AllReduce AllGather ReduceScatter Broadcast Reduce Send Recv GroupStart GroupEnd";
const NCCL_VERSION: &str = r#"int ncclGetVersion(int* code) { return puts("a log line"), *code = 22703, 0; }"#;

/// It finds NCCL and its names in the scene's folder.
fn verify(scene: &Scene, flags: &[&str]) -> Child {
    let mut command = command(&[&["verify"], flags].concat());
    command.env("LD_LIBRARY_PATH", scene.folder()).env("WARPRING_DIR", scene.folder()).spawn().unwrap()
}

fn build_nccl(scene: &Scene, source: &str) {
    let (file, library) = (scene.name("nccl.c"), scene.name("libnccl.so.2"));
    std::fs::write(&file, format!("#include <stdio.h>\n#include <unistd.h>\n{source}")).unwrap();
    assert!(Command::new("cc").args(["-shared", "-fPIC", &file, "-o", &library]).status().unwrap().success());
}

/// Waits until two ranks are making calls, and gives their processes.
fn busy_ranks(verify: &Child) -> Vec<Pid> {
    let read = |pid: &str, file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let (first, mut ranks) = (verify.id().to_string(), vec![]);
    eventually("two ranks hold the buffers of a call", || {
        let kib = |pid: &str| read(pid, "status").split_once("RssAnon:")?.1.split_whitespace().next()?.parse().ok();
        let children = read(&first, &format!("task/{first}/children"));
        let busy = children.split_whitespace().filter(|pid| kib(pid) > Some(8192));
        ranks = busy.map(|pid| Pid::from_raw(pid.parse().unwrap())).collect();
        ranks.len() == 2
    });
    ranks
}

#[test]
fn every_call_is_checked_and_timed_at_three_sizes() {
    let scene = Scene::new();
    let others: String =
        NCCL_FUNCTIONS.split_whitespace().map(|name| format!("void nccl{name}(void) {{}}\n")).collect();
    build_nccl(&scene, &(others + NCCL_VERSION));
    let report: Value = serde_json::from_slice(&succeeds(verify(&scene, &["--allow-host-only", "--json"]))).unwrap();
    assert_eq!(
        json!([report["ok"], report["gpus"], report["paths"][0]["memory"], report["version"], report["nccl"]]),
        json!([true, 0, "host", env!("CARGO_PKG_VERSION"), "2.27.3"])
    );
    let sizes = |case| if case == "barrier" { vec![0] } else { vec![16 << 10, 1 << 20, 4 << 20] };
    let expected =
        CALLS.split_whitespace().flat_map(|case| sizes(case).into_iter().map(move |bytes| json!([case, bytes, true])));
    let calls = report["groups"][0]["calls"].as_array().unwrap();
    let found = calls.iter().map(|call| json!([call["case"], call["bytes"], call["ok"]]));
    assert_eq!(found.collect::<Value>(), expected.collect::<Value>());
    assert!(calls.iter().all(|call| call["us"].as_f64() > Some(0.0) && call["nccl_us"].is_null()), "{report}");
}

#[test]
fn a_host_only_verify_cannot_pass_for_a_gpu_one() {
    let scene = Scene::new();
    std::fs::write(scene.name("libnccl.so.2"), "not a library").unwrap();
    let output = verify(&scene, &[]).wait_with_output().unwrap();
    let (text, said) = (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    assert!(output.status.code() == Some(1) && said.contains("--allow-host-only"), "{said}");
    let line = |start| text.lines().find(|line| line.starts_with(start)).unwrap_or_default();
    assert!(line("NCCL:").contains("libnccl.so.2") && line("NCCL:").contains("LD_LIBRARY_PATH"), "{text}");
    assert!(line("group:").ends_with("2 ranks in host memory") && line("send-recv").ends_with("ok"), "{text}");
    assert!(line("result:").contains("FAILED: no usable GPU"), "{text}");
}

#[test]
fn an_nccl_that_is_old_or_crashes_costs_one_line() {
    let scene = Scene::new();
    let crashes = "__attribute__((constructor)) static void crash(void) { _exit(7); }";
    for (source, cause) in [(NCCL_VERSION, "2.13 or later"), (crashes, "exit status: 7")] {
        build_nccl(&scene, source);
        let text = String::from_utf8(succeeds(verify(&scene, &["--allow-host-only"]))).unwrap();
        let lines: Vec<_> = text.lines().filter(|line| line.contains("NCCL")).collect();
        assert!(lines.len() == 1 && lines[0].contains(cause) && text.ends_with("result:    ok\n"), "{text}");
    }
}

#[test]
fn a_rank_that_dies_fails_one_call_and_the_rest_still_run() {
    let scene = Scene::new();
    let verify = verify(&scene, &["--allow-host-only", "--json"]);
    kill(busy_ranks(&verify)[0], Signal::SIGKILL).unwrap();
    let output = verify.wait_with_output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &report["ok"]), (Some(1), &json!(false)));
    let calls = report["groups"][0]["calls"].as_array().unwrap();
    let errors: Vec<_> = calls.iter().filter_map(|call| call["error"].as_str()).collect();
    assert!(calls.len() == 31 && errors.len() == 1 && errors[0].contains("SIGKILL"), "{report}");
    assert_eq!(calls[30]["ok"], true);
}

#[test]
fn no_rank_outlives_a_verify_that_is_killed() {
    let scene = Scene::new();
    let mut verify = verify(&scene, &["--allow-host-only"]);
    busy_ranks(&verify);
    verify.kill().unwrap();
    // Every rank holds standard error open, so this waits for them all.
    let output = verify.wait_with_output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert_eq!(std::fs::read_dir(scene.folder()).unwrap().count(), 0);
}
