//! The example programs, run as their users run them.

use std::path::Path;
use std::process::Command;

/// The example's command. `cargo test --test NAME` builds no examples, so this does.
pub fn example(name: &str) -> Command {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let mut build = Command::new(env!("CARGO"));
    let built = build.args(["build", "--quiet", "--example", name, "--target-dir"]).arg(target).status().unwrap();
    assert!(built.success(), "{name} does not build");
    Command::new(target.join("debug/examples").join(name))
}

/// Whether it succeeded, and all that it printed.
pub fn run(command: &mut Command) -> (bool, String) {
    let names = tempfile::tempdir().unwrap();
    let output = command.env("WARPRING_DIR", names.path()).output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}
