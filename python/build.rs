//! A wheel also has the library that `warpring run` preloads. maturin builds only one, so this builds the other.

use std::env::var_os;
use std::path::PathBuf;
use std::process::Command;

const LIBRARY: &str = "libwarpring_nccl.so";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if var_os("CARGO_FEATURE_WHEEL").is_none() {
        return;
    }
    for sources in ["../nccl", "../src", "../cuda", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={sources}");
    }
    let [cargo, target, out] =
        ["CARGO", "TARGET", "OUT_DIR"].map(|name| PathBuf::from(var_os(name).expect("cargo sets it")));
    // The outer build has locked its own folder.
    let folder = out.join("nccl");
    let mut build = Command::new(cargo);
    build.args(["build", "--release", "--manifest-path", "../nccl/Cargo.toml", "--target"]).arg(&target);
    build.arg("--target-dir").arg(&folder).env("CARGO_PROFILE_RELEASE_STRIP", "true");
    assert!(build.status().is_ok_and(|status| status.success()), "{build:?} failed");
    std::fs::copy(folder.join(target).join("release").join(LIBRARY), out.join(LIBRARY)).expect("it has been built");
}
