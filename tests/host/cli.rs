//! The `warpring` command, on host memory.

use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{SigHandler, Signal, kill, signal};
use serde_json::{Value, json};
use warpring::{Consumer, Listener, Producer};

use crate::common::*;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_warpring");

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(PROGRAM);
    command
        .args(arguments)
        .env("CUDA_VISIBLE_DEVICES", "")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

fn start(arguments: &[&str]) -> Child {
    command(arguments).spawn().unwrap()
}

pub fn succeeds(child: Child) -> Vec<u8> {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn fails_saying(child: Child, text: &str) {
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)) && said.contains(text), "{}: {said}", output.status);
}

pub fn json(arguments: &[&str]) -> Value {
    serde_json::from_slice(&succeeds(start(&[arguments, &["--json"]].concat()))).unwrap()
}

fn wait_for_name(name: &str) {
    eventually("the ring appears", || command(&["inspect", name]).output().unwrap().status.success());
}

#[test]
fn pingpong_reports_its_stable_keys_and_says_which_memory_it_chose() {
    for (size, bytes) in [("0", 0), ("8", 8), ("4k", 4096), ("5MiB", 5 << 20)] {
        let report = json(&["pingpong", "--size", size, "--rounds", "3"]);
        assert_eq!(
            report.as_object().unwrap().keys().collect::<Vec<_>>(),
            ["memory", "size", "rounds", "p50_us", "p99_us", "p999_us"]
        );
        assert_eq!((&report["memory"], &report["size"], &report["rounds"]), (&json!("host"), &json!(bytes), &json!(3)));
        assert!(0.0 < report["p50_us"].as_f64().unwrap() && report["p50_us"].as_f64() <= report["p999_us"].as_f64());
    }
    let said = start(&["pingpong", "--rounds", "3"]).wait_with_output().unwrap().stderr;
    assert!(String::from_utf8(said).unwrap().contains("Using host memory and two CPU threads (no usable GPU"));
}

#[test]
fn bad_flags_and_missing_things_name_their_cause() {
    let scene = Scene::new();
    let ring = scene.name("r");
    let cases: [(&[&str], &str); 23] = [
        (&["pingpong", "--memory", "gpu"], "no usable GPU"),
        (&["pingpong", "--memory", "host", "--mps"], "are for GPU memory"),
        (&["pingpong", "--size", "lots"], "not a size"),
        (&["pingpong", "--rounds", "0"], "--rounds"),
        (&["pingpong", "--devices", "0"], "two GPU numbers"),
        (&["bench", "--case", "stream"], "no usable GPU"),
        (&["bench", "--ranks", "1"], "2..=8"),
        (&["bench", "--ranks", "9"], "2..=8"),
        (&["bench", "--ranks", "4", "--case", "kernel"], "`kernel` is not one"),
        (&["bench", "--ranks", "4", "--svg", "chart.svg"], "cannot be used with"),
        (&["bench", "--ranks", "4", "--size", "0"], "from 1 byte to 1 GiB"),
        (&["bench", "--ranks", "4", "--size", "2g"], "from 1 byte to 1 GiB"),
        (&["bench", "--size", "4k"], "--ranks"),
        (&["bench", "--eager"], "--ranks"),
        (&["send", &ring, "no-such-file"], "cannot read \"no-such-file\""),
        (&["send", &ring, "."], "is a directory"),
        (&["send", &ring, "--memory", "gpu"], "no usable GPU"),
        (&["send", &ring, "--timeout", "0.05"], "no consumer has come"),
        (&["recv", &ring, "--timeout", "soon"], "number of seconds"),
        (&["recv", &ring, "-o", "/no/such/folder/file"], "cannot write"),
        (&["recv", &ring, "-o", "no-such-folder/"], "cannot write"),
        (&["recv", &ring, "-o", &"n".repeat(300)], "too long"),
        (&["inspect", &ring], "no live ring"),
    ];
    cases.into_iter().for_each(|(arguments, text)| fails_saying(start(arguments), text));
}

#[test]
fn bytes_are_piped_whichever_side_starts_first() {
    let scene = Scene::new();
    let (ring, input, output) = (scene.name("r"), scene.name("in"), scene.name("out"));
    for length in [0, 1, 20_000_003] {
        std::fs::write(&input, filled(length, 1)).unwrap();
        let sender = start(&["send", &ring, &input]);
        wait_for_name(&ring);
        assert_eq!(succeeds(start(&["recv", &ring])), filled(length, 1));
        succeeds(sender);

        let receiver = start(&["recv", &ring, "-o", &output]);
        wait_for_name(&ring);
        let mut sender = start(&["send", &ring]);
        sender.stdin.take().unwrap().write_all(&filled(length, 2)).unwrap();
        _ = [sender, receiver].map(succeeds);
        assert_eq!(std::fs::read(&output).unwrap(), filled(length, 2));
    }
}

#[test]
fn a_cut_stream_fails_on_the_other_side_and_spares_the_old_file() {
    let scene = Scene::new();
    let (ring, output) = (scene.name("r"), scene.name("out"));
    std::fs::write(&output, "old").unwrap();
    let (receiver, mut sender) = (start(&["recv", &ring, "-o", &output]), start(&["send", &ring]));
    sender.stdin.as_mut().unwrap().write_all(&filled(20 << 20, 1)).unwrap();
    sender.kill().unwrap();
    fails_saying(receiver, "died");
    assert_eq!(sender.wait().unwrap().signal(), Some(9));
    assert_eq!(std::fs::read(&output).unwrap(), b"old");

    let (receiver, mut sender) = (start(&["recv", &ring, "-o", "/dev/full"]), start(&["send", &ring]));
    sender.stdin.take().unwrap().write_all(b"lost").unwrap();
    fails_saying(receiver, "No space left");
    fails_saying(sender, "consumer");
}

#[test]
fn a_sender_fails_if_its_receiver_goes_after_the_last_byte_and_before_the_end() {
    let scene = Scene::new();
    let (ring, output) = (scene.name("r"), scene.name("out"));
    let (mut receiver, mut sender) = (start(&["recv", &ring, "-o", &output]), start(&["send", &ring]));
    sender.stdin.as_mut().unwrap().write_all(b"all of it").unwrap();
    wait_for_name(&ring);
    eventually("the bytes are taken", || {
        let report = json(&["inspect", &ring]);
        report["peers"][0]["driver"] == "cpu" && report["filled_slots"] == 0 && report["peers"][1]["waiting"] == true
    });
    receiver.kill().and_then(|()| receiver.wait()).unwrap();
    fails_saying(sender, "died");
}

#[test]
fn output_goes_through_a_link_and_is_added_to_a_descriptor() {
    let scene = Scene::new();
    let (ring, link, log) = (scene.name("r"), scene.name("link"), scene.name("log"));
    std::os::unix::fs::symlink("target", &link).unwrap();
    std::fs::write(&log, "old\n").unwrap();
    for output in [&link, "/dev/stderr"] {
        let appended = std::fs::File::options().append(true).open(&log).unwrap();
        let receiver = command(&["recv", &ring, "-o", output]).stderr(appended).spawn().unwrap();
        let mut sender = start(&["send", &ring]);
        sender.stdin.take().unwrap().write_all(b"new").unwrap();
        _ = [sender, receiver].map(succeeds);
    }
    assert_eq!(std::fs::read(scene.name("target")).unwrap(), b"new");
    let log = std::fs::read_to_string(log).unwrap();
    assert!(log.starts_with("old\nUsing ring") && log.ends_with("in host memory.\nnew"), "{log}");
}

#[test]
fn ctrl_c_ends_an_empty_receive_and_a_full_send_and_leaves_nothing() {
    let scene = Scene::new();
    let (ring, output) = (scene.name("r"), scene.name("out"));
    for arguments in [&["recv", &ring, "-o", &output][..], &["send", &ring, "/dev/zero"]] {
        let mut waiter = command(arguments);
        // A shell starts background jobs with SIGINT ignored.
        // SAFETY: `signal` may be called between fork and exec.
        unsafe { waiter.pre_exec(|| Ok(signal(Signal::SIGINT, SigHandler::SigDfl).map(drop)?)) };
        let mut waiter = waiter.spawn().unwrap();
        wait_for_name(&ring);
        eventually("it waits", || json(&["inspect", &ring])["peers"][0]["waiting"] == true);
        kill(nix::unistd::Pid::from_raw(waiter.id() as i32), Signal::SIGINT).unwrap();
        assert_eq!(waiter.wait().unwrap().signal(), Some(Signal::SIGINT as i32));
        drop(Producer::create(&ring, small()).unwrap());
        assert_eq!(std::fs::read_dir(scene.folder()).unwrap().count(), 0);
    }
}

#[test]
fn ls_lists_live_names_only() {
    let scene = Scene::new();
    let victim = scene.role(|_| (Producer::create(&scene.name("dead"), small()).unwrap(), say("ready"), pause()).2);
    let mut victim = victim.start("");
    victim.hear();
    victim.kill();
    let _live = (Consumer::create(&scene.name("a"), small()), Producer::create(&scene.name("b"), small().broadcast()));
    let _listener = Listener::bind(&scene.name("c"), small());
    let listed = succeeds(command(&["ls", "--json"]).env("WARPRING_DIR", scene.folder()).spawn().unwrap());
    let listed: Vec<Value> = serde_json::from_slice(&listed).unwrap();
    let rows: Vec<_> = listed.iter().map(|row| json!([row["name"], row["kind"], row["slots"]])).collect();
    assert_eq!(rows, [json!(["a", "ring", 4]), json!(["b", "broadcast", 4]), json!(["c", "listener", null])]);
}

#[test]
fn inspect_says_who_waits_for_whom_even_if_the_creator_is_stopped() {
    let scene = Scene::new();
    let ring = scene.name("r");
    let consumer = scene.role(|_| {
        let mut rx = Consumer::create(&ring, small()).unwrap();
        pause();
        [8, 300, 8, 8].into_iter().for_each(|length| assert_eq!(*rx.recv(LONG).unwrap(), filled(length, 1)));
    });
    let (consumer, mut tx) = (consumer.start(""), Producer::open(&ring, LONG).unwrap());
    let producer = std::thread::spawn(move || [8, 300, 8, 8].map(|length| tx.send(&filled(length, 1), LONG).unwrap()));
    eventually("the producer waits", || json(&["inspect", &ring])["peers"][0]["waiting"] == true);
    for responsive in [true, false] {
        (!responsive).then(|| consumer.stop());
        let report = json(&["inspect", &ring]);
        assert_eq!((&report["responsive"], &report["filled_slots"]), (&json!(responsive), &json!(4)));
        assert_eq!(report["peers"][0]["waiting_for"], json!([consumer.pid()]));
        assert_eq!(
            (&report["peers"][1]["pid"], &report["peers"][1]["waiting"]),
            (&json!(consumer.pid()), &json!(false))
        );
    }
    let text = String::from_utf8(succeeds(start(&["inspect", &ring]))).unwrap();
    assert!(
        text.contains("does not answer") && text.contains(&format!("WAITING for pid {}", consumer.pid())),
        "{text}"
    );
    consumer.signal(Signal::SIGCONT);
    consumer.finish();
    producer.join().unwrap();
}

#[test]
fn doctor_explains_a_machine_with_no_gpu() {
    let report = json(&["doctor"]);
    assert!(report["driver"]["problem"].as_str().unwrap().contains("no usable GPU"));
    assert_eq!(
        (&report["path"], &report["limits"]["consumers"]),
        (&json!("host rings between CPU threads"), &json!(64))
    );
}

/// Each library has only the two functions, so every other symbol is missing.
#[test]
fn the_toolkit_s_stub_hides_no_driver_and_is_named_where_it_is_the_only_one() {
    let scene = Scene::new();
    let library = |path: &str, status: u32| {
        let (source, path) = (scene.name("driver.c"), scene.folder().join(path));
        let functions = format!(
            "int cuInit() {{ return {status}; }} int cuDriverGetVersion(int* v) {{ *v = 12060; return {status}; }}"
        );
        std::fs::write(&source, functions).and_then(|()| std::fs::create_dir_all(path.parent().unwrap())).unwrap();
        assert!(Command::new("cc").args(["-shared", "-o"]).arg(path).arg(source).status().unwrap().success());
    };
    let driver = |folders: &[&str]| {
        let path = Vec::from_iter(folders.iter().map(|folder| scene.name(folder))).join(":");
        let output = command(&["doctor", "--json"]).env("LD_LIBRARY_PATH", path).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["driver"].clone()
    };
    library("stubs/libcuda.so", 34);
    library("real/libcuda.so.1", 0);
    library("linked/libcuda.so.1", 34);
    let found = driver(&["stubs", "real"]);
    assert!(found["cuda"] == "12.6" && found["problem"].as_str().unwrap().contains("cuDeviceGetCount"), "{found}");
    assert!(driver(&["linked", "real"])["problem"].as_str().unwrap().contains("is the toolkit's stub"));
}

#[test]
fn bench_gives_rows_and_a_chart() {
    let scene = Scene::new();
    let rows = json(&["bench", "--svg", &scene.name("chart.svg")]);
    let sizes: Vec<_> =
        rows.as_array().unwrap().iter().map(|row| json!([row["case"], row["bytes"], row["us"].is_f64()])).collect();
    assert_eq!(sizes, [8, 4096, 65536, 1 << 20].map(|bytes| json!(["host", bytes, true])));
    assert!(std::fs::read_to_string(scene.name("chart.svg")).unwrap().contains("<polyline"));
}

#[test]
fn bench_runs_every_collective_with_nccl_tests_bandwidths() {
    for (ranks, shared_out) in [(2, 1024), (3, 1008), (8, 1024)] {
        let others = f64::from(ranks - 1) / f64::from(ranks);
        let expected = [
            ("all-reduce", 1000, 2.0 * others),
            ("all-gather", shared_out, others),
            ("reduce-scatter", shared_out, others),
            ("all-to-all", shared_out, others),
            ("broadcast", 1000, 1.0),
            ("reduce", 1000, 1.0),
            ("gather", shared_out, others),
            ("scatter", shared_out, others),
            ("barrier", 0, 0.0),
        ];
        let rows = json(&["bench", "--ranks", &ranks.to_string(), "--size", "999"]);
        assert_eq!(rows.as_array().unwrap().len(), expected.len());
        for (row, (case, bytes, factor)) in rows.as_array().unwrap().iter().zip(expected) {
            assert_eq!(json!([row["case"], row["bytes"], row["ranks"]]), json!([case, bytes, ranks]));
            let [us, algbw, busbw] = ["us", "algbw_gbps", "busbw_gbps"].map(|key| row[key].as_f64().unwrap());
            let is_near = |found: f64, exact: f64| (found - exact).abs() <= 0.001 + exact / 100.0;
            let gbps = f64::from(bytes) / us / 1e3;
            assert!(is_near(algbw, gbps) && is_near(busbw, gbps * factor), "{row}");
        }
    }
}

#[test]
fn bench_names_a_rank_that_is_killed_and_leaves_no_process() {
    for victim in [2, 0] {
        let sizes = ["--size", "1m"].repeat(1000);
        let bench = start(&[&["bench", "--ranks", "3"], &sizes[..]].concat());
        let mut pids = vec![];
        eventually("the ranks share memory", || {
            let started = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", bench.id())).unwrap();
            pids = [bench.id()].into_iter().chain(started.split_whitespace().map(|pid| pid.parse().unwrap())).collect();
            let maps = |pid| std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
            // More than the group's page, so every rank has connected.
            pids.len() == 3 && pids.iter().all(|pid| maps(pid).matches("memfd:warpring").count() > 1)
        });
        kill(nix::unistd::Pid::from_raw(pids[victim] as i32), Signal::SIGKILL).unwrap();
        // Every rank holds standard error open, so this waits for them all.
        let output = bench.wait_with_output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && output.stdout.is_empty(), "{said}");
        assert!(
            said.contains(&format!("rank {victim} died")) || said.contains(&format!("rank {victim} failed (")),
            "{said}"
        );
    }
}
