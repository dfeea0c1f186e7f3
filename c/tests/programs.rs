//! Compiles the C programs beside this file against the library, and runs them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

const C99: [&str; 3] = ["cc", "-std=c99", "-pedantic"];

/// The folder with both libraries. `cargo test` builds neither, since no Rust test can link them.
static LIBRARIES: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    succeed(Command::new(env!("CARGO")).args(["build", "--package", "warpring-c", "--target-dir"]).arg(target));
    target.join("debug")
});

fn succeed(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
}

fn run(compiler: &[&str], source: &str, library: &str) {
    let (package, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")), tempfile::tempdir().unwrap());
    let program = folder.path().join("program");
    succeed(
        Command::new(compiler[0])
            .args(&compiler[1..])
            .current_dir(package)
            .args(["-Wall", "-Wextra", "-Werror", "-Iinclude", "-isystem", "../cuda"])
            .args([package.join("tests").join(source), LIBRARIES.join(library)])
            .args(["-pthread", "-ldl", "-lm", "-o"])
            .arg(&program),
    );
    succeed(Command::new(program).env("LD_LIBRARY_PATH", &*LIBRARIES).env("WARPRING_DIR", folder.path().join("names")));
}

#[test]
fn messages_cross_between_processes() {
    run(&C99, "messages.c", "libwarpring.so");
}

#[test]
fn the_static_library_works_too() {
    run(&C99, "messages.c", "libwarpring.a");
}

#[test]
fn broadcasts_channels_and_listeners_serve_many_peers() {
    run(&C99, "many_peers.c", "libwarpring.so");
}

#[test]
fn a_pool_s_buffer_is_shared_and_its_loan_hears_of_a_death() {
    run(&C99, "pools.c", "libwarpring.so");
}

#[test]
fn every_collective_works_between_three_processes() {
    run(&C99, "groups.c", "libwarpring.so");
}

#[test]
fn a_group_goes_on_without_a_dead_rank_and_a_dropped_one() {
    run(&C99, "shrinking.c", "libwarpring.so");
}

#[test]
fn timeouts_lost_peers_and_panics_are_statuses() {
    run(&C99, "failures.c", "libwarpring.so");
}

#[test]
fn bad_arguments_are_refused_and_harm_nothing() {
    run(&C99, "arguments.c", "libwarpring.so");
}

#[test]
#[ignore = "needs g++"]
fn the_two_headers_agree_in_cpp() {
    run(&["g++", "-std=c++17"], "both_headers.cpp", "libwarpring.so");
}
