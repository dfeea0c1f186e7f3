//! Real processes for a test. A child runs the same test up to its role, plays it and exits, so a test
//! declares its roles before it does anything else. The whole scene has an outer deadline.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

const MARK: &str = "scene says: ";

pub struct Scene {
    folder: PathBuf,
    test: String,
    roles: Cell<u32>,
    _temporary: Option<tempfile::TempDir>,
    _watchdog: Sender<()>,
}

impl Scene {
    pub fn new() -> Self {
        Self::lasting(Duration::from_secs(120))
    }

    pub fn lasting(deadline: Duration) -> Self {
        let test = std::thread::current().name().unwrap().to_owned();
        let (watchdog, done) = channel();
        let name = test.clone();
        std::thread::spawn(move || {
            if done.recv_timeout(deadline) == Err(RecvTimeoutError::Timeout) {
                _ = writeln!(std::io::stderr(), "{name} hung");
                std::process::exit(99);
            }
        });
        let inherited = std::env::var_os("SCENE_FOLDER");
        let temporary = inherited.is_none().then(|| tempfile::tempdir().unwrap());
        let folder = inherited.map_or_else(|| temporary.as_ref().unwrap().path().to_owned(), PathBuf::from);
        Self { folder, test, roles: Cell::new(0), _temporary: temporary, _watchdog: watchdog }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// A ring's name that no other test uses.
    pub fn name(&self, name: &str) -> String {
        self.folder.join(name).to_str().unwrap().to_owned()
    }

    /// `play` gets the argument given to `start`.
    pub fn role(&self, play: impl FnOnce(&str)) -> Role {
        let number = self.roles.replace(self.roles.get() + 1).to_string();
        if std::env::var("SCENE_ROLE").is_ok_and(|role| role == number) {
            play(&std::env::var("SCENE_ARGUMENT").unwrap());
            std::process::exit(0);
        }
        Role { folder: self.folder.clone(), test: self.test.clone(), number }
    }

    /// Runs `play` in a process of its own, for a test that counts or changes process-wide things.
    pub fn alone(&self, play: impl FnOnce()) {
        self.role(|_| play()).start("").finish();
    }
}

pub struct Role {
    folder: PathBuf,
    test: String,
    number: String,
}

impl Role {
    /// Where there are several GPUs, it runs on the second.
    pub fn start(&self, argument: impl ToString) -> Peer {
        self.start_with(argument, &[])
    }

    pub fn start_with(&self, argument: impl ToString, environment: &[(&str, &str)]) -> Peer {
        self.spawn(1, argument, environment)
    }

    /// On the GPU with that number, counted round and round.
    pub fn start_at(&self, place: usize, argument: impl ToString) -> Peer {
        self.spawn(place, argument, &[])
    }

    fn spawn(&self, place: usize, argument: impl ToString, environment: &[(&str, &str)]) -> Peer {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &self.test, "--include-ignored", "--nocapture"]);
        command.envs(super::machine::environment_at(place)).envs(environment.iter().copied());
        command
            .env("SCENE_FOLDER", &self.folder)
            .env("SCENE_ROLE", &self.number)
            .env("SCENE_ARGUMENT", argument.to_string());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Peer { output: BufReader::new(child.stdout.take().unwrap()), child }
    }
}

/// In a role: ends the test's `hear`.
pub fn say(word: impl std::fmt::Display) {
    println!("{MARK}{word}");
}

/// In a role: waits for the test's `nudge` or `finish`.
pub fn pause() {
    _ = std::io::stdin().read(&mut [0]).unwrap();
}

pub struct Peer {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Peer {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn hear(&mut self) -> String {
        let mut lines = self.output.by_ref().lines().map(Result::unwrap);
        lines.find_map(|line| Some(line.split_once(MARK)?.1.to_owned())).expect("the peer ended without a word")
    }

    pub fn nudge(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"x").unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Returns once it has stopped.
    pub fn stop(&self) {
        self.signal(Signal::SIGSTOP);
        waitpid(Pid::from_raw(self.pid() as i32), Some(WaitPidFlag::WUNTRACED)).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// It must still be running: a peer that failed by itself is no victim.
    pub fn kill(mut self) {
        use std::os::unix::process::ExitStatusExt;
        self.child.kill().unwrap();
        assert_eq!(self.child.wait().unwrap().signal(), Some(Signal::SIGKILL as i32), "the peer ended by itself");
    }

    pub fn finish(mut self) {
        let status = self.child.wait().unwrap();
        assert!(status.success(), "the peer failed: {status}");
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Killing a busy MPS client can take the others down. Its own waits have deadlines.
        if std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").is_none() {
            _ = self.child.kill();
        }
        _ = self.child.wait();
    }
}
