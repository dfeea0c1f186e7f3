//! The CUDA header under other compilers. `CXX` and `NVCC` name them.
//!
//! `scripts/check-release` runs the C++ tests again on the released header, which `WARPRING_RELEASE` then leads to.

#[path = "../common/mod.rs"]
mod common;

use std::path::Path;
use std::process::Command;

use common::*;
use libloading::Library;
use warpring::internals::{HostCodeEnd, starting_at};
use warpring::{Consumer, Header, Producer, RingConfig};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// `warpring::Status`.
const CLOSED: u32 = 1;
const PEER_DIED: u32 = 2;
const LAYOUT_MISMATCH: u32 = 7;

fn compile(variable: &str, default: &str, arguments: &[&str]) {
    let compiler = std::env::var(variable).unwrap_or(default.into());
    assert!(Command::new(compiler).current_dir(ROOT).args(arguments).status().unwrap().success());
}

fn release() -> Option<String> {
    std::env::var("WARPRING_RELEASE").ok()
}

fn build_peer(scene: &Scene) {
    let tree = release().unwrap_or(ROOT.into());
    let flags = [
        "-std=c++17",
        "-O2",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-shared",
        "-fPIC",
        &format!("-I{tree}/cuda"),
        &format!("{tree}/tests/toolchain/peer.cpp"),
        "-o",
    ];
    compile("CXX", "g++", &[&flags[..], &[&scene.name("peer.so")]].concat());
}

fn call<F: Copy>(scene: &Scene, name: &str) -> F {
    // SAFETY: it is our own library, never unloaded, and callers give the function's type.
    unsafe { *Box::leak(Box::new(Library::new(scene.name("peer.so")).unwrap())).get(name.as_bytes()).unwrap() }
}

fn run_all(scene: &Scene, name: &str, config: RingConfig, lengths: &[usize]) -> u32 {
    call::<extern "C" fn(RingConfig, *const usize, usize) -> u32>(scene, name)(config, lengths.as_ptr(), lengths.len())
}

fn relay_slots(scene: &Scene, from: RingConfig, to: RingConfig) -> u32 {
    call::<extern "C" fn(RingConfig, RingConfig) -> u32>(scene, "relay_slots")(from, to)
}

/// The released header may refuse today's rings. It must then do so in every call, and move nothing.
fn release_is_refused(scene: &Scene) -> bool {
    if release().is_none() {
        return false;
    }
    let (tx, mut rx) = ends(&scene.name("refused-out"), small());
    let to = HostCodeEnd::producer(tx);
    if run_all(scene, "send_all", to.config, &[8]) != LAYOUT_MISMATCH {
        return false;
    }
    let (mut tx, from) = ends(&scene.name("refused-in"), small());
    tx.send(&filled(8, 0), LONG).unwrap();
    let from = HostCodeEnd::consumer(from);
    assert_eq!(run_all(scene, "recv_all", from.config, &[]), LAYOUT_MISMATCH);
    assert_eq!(relay_slots(scene, from.config, to.config), LAYOUT_MISMATCH);
    fails!(rx.try_recv(), Empty);
    fails!(tx.flush(SHORT), TimedOut);
    true
}

/// Every packet length, then up to several rings, from a position that passes 2^32.
fn lengths() -> Vec<usize> {
    (0..30_000).map(|number| if number % 7 == 0 { number * 13 % 2500 } else { number % 18 }).collect()
}

fn specs() -> [warpring::RingSpec; 2] {
    [small(), small().broadcast()].map(|spec| starting_at(spec, (1 << 32) - 1000))
}

fn send_lengths(tx: &mut Producer) {
    for (number, length) in (0..).zip(lengths()) {
        let payload = filled(length, number);
        match number % 5 {
            0 => tx.send_with(&Header::bytes(length).with_tag(number), &[&payload], LONG).unwrap(),
            _ => tx.send(&payload, LONG).unwrap(),
        }
    }
}

fn recv_lengths(rx: &mut Consumer) {
    for (number, length) in (0..).zip(lengths()) {
        let message = rx.recv(LONG).unwrap();
        assert_eq!(
            (&*message, message.header().tag()),
            (&filled(length, number)[..], (number % 5 == 0).then_some(number))
        );
    }
}

#[test]
#[ignore = "needs g++"]
fn cpp_sends_to_rust() {
    let scene = Scene::new();
    let producer = scene.role(|spec| {
        let mut tx = Producer::create(&scene.name(spec), specs()[spec.parse::<usize>().unwrap()]).unwrap();
        tx.wait_for_consumers(1, LONG).unwrap();
        let end = HostCodeEnd::producer(tx);
        assert_eq!(run_all(&scene, "send_all", end.config, &lengths()), 0);
    });
    build_peer(&scene);
    if release_is_refused(&scene) {
        return;
    }
    for spec in ["0", "1"] {
        let (producer, mut rx) = (producer.start(spec), Consumer::open(&scene.name(spec), LONG).unwrap());
        recv_lengths(&mut rx);
        fails!(rx.recv(LONG), Closed);
        producer.finish();
    }
}

#[test]
#[ignore = "needs g++"]
fn rust_sends_to_cpp_which_tells_a_close_from_a_failure() {
    let scene = Scene::new();
    let consumer = scene.role(|_| {
        let end = HostCodeEnd::consumer(Consumer::open(&scene.name("r"), LONG).unwrap());
        say(run_all(&scene, "recv_all", end.config, &lengths()));
    });
    build_peer(&scene);
    if release_is_refused(&scene) {
        return;
    }
    for (spec, ending) in specs().into_iter().zip([CLOSED, PEER_DIED]) {
        let (mut tx, mut consumer) = (Producer::create(&scene.name("r"), spec).unwrap(), consumer.start(""));
        tx.wait_for_consumers(1, LONG).unwrap();
        send_lengths(&mut tx);
        if ending == CLOSED {
            tx.close(LONG).unwrap()
        } else {
            tx.abort()
        }
        assert_eq!(consumer.hear(), ending.to_string());
        consumer.finish();
    }
}

#[test]
#[ignore = "needs g++"]
fn cpp_relays_slot_by_slot_between_two_rust_ends() {
    let scene = Scene::new();
    let relay = scene.role(|_| {
        let from = HostCodeEnd::consumer(Consumer::open(&scene.name("in"), LONG).unwrap());
        let to = HostCodeEnd::producer(Producer::open(&scene.name("out"), LONG).unwrap());
        assert_eq!(relay_slots(&scene, from.config, to.config), CLOSED);
    });
    build_peer(&scene);
    if release_is_refused(&scene) {
        return;
    }
    let mut tx = Producer::create(&scene.name("in"), specs()[0]).unwrap();
    let (mut rx, relay) = (Consumer::create(&scene.name("out"), specs()[0]).unwrap(), relay.start(""));
    std::thread::scope(|scope| {
        scope.spawn(move || send_lengths(&mut tx));
        recv_lengths(&mut rx);
    });
    relay.finish();
}

#[test]
#[ignore = "needs g++"]
fn a_header_of_another_layout_version_refuses_the_ring() {
    let scene = Scene::new();
    build_peer(&scene);
    let mut end = HostCodeEnd::producer(Producer::create(&scene.name("r"), small()).unwrap());
    // SAFETY: the version is the config's first field in every layout.
    unsafe { *(&raw mut end.config).cast::<u32>() += 1 };
    assert_eq!(run_all(&scene, "send_all", end.config, &[8]), LAYOUT_MISMATCH);
}

#[test]
#[ignore = "needs nvcc"]
fn nvcc_compiles_the_header_as_files_and_as_the_crate_s_text() {
    let scene = Scene::new();
    std::fs::write(scene.name("warpring.cuh"), warpring::CUDA_HEADER).unwrap();
    let sources = [
        ("tests/gpu/kernels.cu", Path::new("cuda")),
        ("examples/kernel_pingpong.cu", scene.folder()),
        ("cuda/kernels/stream.cu", Path::new(".")),
    ];
    for (source, include) in sources {
        let (include, object) = (format!("-I{}", include.display()), scene.name("out.o"));
        compile(
            "NVCC",
            "nvcc",
            &["-std=c++17", "-arch=sm_80", "-Werror=all-warnings", &include, "-c", source, "-o", &object],
        );
    }
}

#[test]
#[ignore = "needs nvcc"]
fn nvcc_compiles_the_manual_s_first_kernel() {
    let scene = Scene::new();
    let (_, rest) = include_str!("../../docs/first-programs.md").split_once("```cpp\n").unwrap();
    let (source, object) = (scene.name("send.cu"), scene.name("send.o"));
    std::fs::write(&source, rest.split_once("```").unwrap().0).unwrap();
    compile(
        "NVCC",
        "nvcc",
        &["-std=c++17", "-arch=sm_80", "-Werror=all-warnings", "-Icuda", "-Ic/include", "-c", &source, "-o", &object],
    );
}
