//! `warpring run` with no GPU, in front of a fake NCCL. python/tests/test_run.py has the real ones.

use std::io::{BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use nix::sys::signal::{SigHandler, Signal, kill};
use nix::unistd::Pid;

/// `cargo test` does not build a library that no Rust test can link.
static WARPRING: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let build = ["build", "--package", "warpring", "--package", "warpring-nccl", "--target-dir"];
    output(Command::new(env!("CARGO")).args(build).arg(target), 0);
    target.join("debug/warpring")
});

/// Standard output and error.
fn output(command: &mut Command, code: i32) -> (String, String) {
    let output = command.output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert_eq!(output.status.code(), Some(code), "{command:?}: {errors}");
    (out, errors)
}

/// A folder with `program`, which finds its NCCL in `the libs`. `other` has another.
struct Scene(tempfile::TempDir);

impl Scene {
    fn new() -> Self {
        let (scene, sources) =
            (Self(tempfile::tempdir().unwrap()), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests"));
        let compile = |source, flags: &[&str]| {
            output(scene.command("cc").arg("-std=gnu2x").arg(sources.join(source)).args(flags), 0)
        };
        for (folder, version) in [("the libs", "-DVERSION=29901"), ("other", "-DVERSION=29902")] {
            std::fs::create_dir(scene.0.path().join(folder)).unwrap();
            compile(
                "fake_nccl.c",
                &["-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", version, &format!("-o{folder}/libnccl.so.2")],
            );
        }
        compile(
            "program.c",
            &["the libs/libnccl.so.2", "-Wl,--disable-new-dtags,-rpath,$ORIGIN/the libs", "-ldl", "-oprogram"],
        );
        scene
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let (mut command, folder) = (Command::new(program), self.0.path());
        command
            .current_dir(folder)
            .env("WARPRING_DIR", folder.join("names"))
            .env("XDG_CACHE_HOME", folder.join("cache"));
        command
    }

    fn run(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(&*WARPRING);
        command.arg("run").args(arguments);
        command
    }
}

#[test]
fn with_no_group_every_call_reaches_nccl_as_it_was_made_and_one_line_says_why() {
    let scene = Scene::new();
    for (what, why, calls) in [
        ("grouped", Some("GPU"), 3),
        ("all", Some("GPU"), 3),
        ("nine", Some("it has 9 ranks"), 10),
        ("apart", Some("not all of its 2 ranks are on this machine"), 2),
        ("unblocked", None, 2),
        ("aborted", None, 0),
        ("forks", None, 2),
    ] {
        let (out, errors) = output(&mut scene.run(&["--", "./program", what]), 0);
        assert_eq!(out, output(scene.command("./program").arg(what), 0).0);
        let reasons = Vec::from_iter(errors.lines().filter(|line| line.contains("runs on NCCL alone")));
        assert!(
            reasons.len() == why.iter().len() && why.is_none_or(|why| reasons[0].contains(why)),
            "{what}: {errors}"
        );
        assert!(errors.contains(&format!("warpring served 0 of {calls} NCCL calls")), "{what}: {errors}");
        assert_eq!(errors.matches("served").count(), 1, "{what}: {errors}");
    }
    assert_eq!(std::fs::read_dir(scene.0.path().join("names")).unwrap().count(), 0);
}

#[test]
fn it_stands_before_the_nccl_that_the_program_would_load_or_the_one_that_is_named() {
    let scene = Scene::new();
    let version = |command: &mut Command| {
        let (out, errors) = output(command, 0);
        assert!(
            errors.contains(&format!("in front of NCCL 2.99.{}", &out[4..5])) && out.ends_with(" 42\n"),
            "{errors}"
        );
        assert!(errors.contains("served nothing, since no process loaded NCCL"), "{errors}");
        out[..5].to_string()
    };
    let plain = ["./program", "version"];
    assert_eq!(version(scene.run(&plain).env("LD_LIBRARY_PATH", "other")), "29901");
    assert_eq!(version(scene.run(&["timeout", "60"]).args(plain)), "29901");
    assert_eq!(version(scene.run(&plain).env("LD_PRELOAD", "other/libnccl.so.2")), "29902");
    assert_eq!(version(scene.run(&["--nccl", "other"]).args(plain)), "29902");
    assert_eq!(
        version(scene.run(&["--nccl", "other/libnccl.so.2", WARPRING.to_str().unwrap(), "run"]).args(plain)),
        "29902"
    );
    for (path, why) in [("names", "there is no NCCL at names"), (file!(), "no NCCL"), ("program", "program")] {
        let (out, errors) = output(scene.run(&["--nccl", path]).args(plain), 1);
        assert!(out.is_empty() && errors.contains("--nccl: ") && errors.contains(why), "{errors}");
    }
}

#[test]
fn a_child_gets_it_by_either_name_whatever_its_library_path() {
    let scene = Scene::new();
    let script =
        "cd /; export LD_LIBRARY_PATH=$OLDPWD/other; for name in libnccl.so libnccl.so.2 $VLLM_NCCL_SO_PATH; do
        $OLDPWD/program open $name || exit; done; $OLDPWD/program all";
    let (_, errors) = output(scene.run(&["sh", "-c", script]).env("VLLM_NCCL_SO_PATH", "the libs/libnccl.so.2"), 0);
    assert!(errors.contains("NCCL 2.99.1") && errors.contains("served 0 of 3"), "{errors}");
}

#[test]
fn the_program_runs_even_where_warpring_cannot() {
    let scene = Scene::new();
    let mut command = scene.run(&["./program", "version"]);
    let (out, errors) = output(command.env("XDG_CACHE_HOME", "/proc/none").env("WARPRING_DIR", "/proc/none"), 0);
    assert!(out == "29901 42\n" && errors.lines().count() == 1 && errors.contains("runs without warpring"), "{errors}");
}

#[test]
fn signals_reach_the_program_and_its_end_is_ours() {
    let scene = Scene::new();
    let shell = |script| scene.run(&["--nccl", "other", "sh", "-c", script]);
    output(&mut shell("exit 7"), 7);
    assert!(output(&mut scene.run(&["./absent"]), 127).1.contains("cannot run ./absent"));
    assert_eq!(shell("kill -SEGV $$").output().unwrap().status.signal(), Some(Signal::SIGSEGV as i32));
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGKILL] {
        let script = "trap 'exit 3' TERM INT HUP; echo; for _ in $(seq 600); do sleep 0.05; done; echo unharmed";
        let mut command = shell(script);
        // Under nohup or in the background, this process ignores some, and then a shell could not trap them.
        // SAFETY: setting a signal's action is safe after a fork.
        unsafe { command.pre_exec(move || nix::sys::signal::signal(signal, SigHandler::SigDfl).map(drop).or(Ok(()))) };
        let mut running = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(running.stdout.take().unwrap()).lines();
        lines.next().unwrap().unwrap();
        kill(Pid::from_raw(running.id() as i32), signal).unwrap();
        assert_eq!(running.wait().unwrap().code(), (signal != Signal::SIGKILL).then_some(3));
        assert!(lines.next().is_none());
    }
}
