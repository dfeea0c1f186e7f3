//! Processes that take orders from this one, each with a deadline.
//!
//! A member's standard input is a socket. An order is a line of JSON on it, and so is the answer, which holds `ok` or
//! `error`. Standard output is no use for answers, since NCCL logs there.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::cli::Outcome;
use crate::cli::pair::TIMEOUT;
use crate::cli::ranks::{GRACE, Ranks};

/// Holds a member's rank.
const MEMBER: &str = "WARPRING_CREW_RANK";
/// How long a member may take to end once there are no more orders.
const LINGER: Duration = Duration::from_secs(20);

/// This process's rank, if it is a member of a crew.
pub(super) fn started_as() -> Option<usize> {
    std::env::var(MEMBER).ok()?.parse().ok()
}

fn messages(socket: impl Read) -> impl Iterator<Item = Value> {
    BufReader::new(socket).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok())
}

fn post(mut socket: &UnixStream, message: &Value) -> std::io::Result<()> {
    socket.write_all(format!("{message}\n").as_bytes())
}

pub(super) struct Crew {
    ranks: Ranks,
    sockets: Vec<UnixStream>,
    /// A rank and its answer, or `None` once it has gone.
    answers: Receiver<(usize, Option<Value>)>,
}

impl Crew {
    /// Starts `size` processes for `work`, and ends them. After a failure the crew takes no more orders.
    pub fn with<T>(size: usize, command: Command, work: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
        let mut crew = Self::start(size, command)?;
        let outcome = work(&mut crew);
        crew.sockets.iter().for_each(|socket| _ = socket.shutdown(Shutdown::Write));
        match (crew.ranks.finish(if outcome.is_ok() { TIMEOUT } else { GRACE }), outcome) {
            (Err(ending), Err(cause)) => Err(format!("{cause}; {ending}").into()),
            (ended, outcome) => ended.and(outcome),
        }
    }

    fn start(size: usize, mut command: Command) -> Outcome<Self> {
        let (sender, answers) = channel();
        let mut crew = Self { ranks: Ranks::starting_at(0), sockets: Vec::new(), answers };
        for rank in 0..size {
            let (ours, theirs) = UnixStream::pair()?;
            let child = command.env(MEMBER, rank.to_string()).stdin(OwnedFd::from(theirs)).stdout(std::io::stderr());
            crew.ranks.children.push(child.spawn().map_err(|error| format!("cannot start rank {rank}: {error}"))?);
            let (answers, sender) = (messages(ours.try_clone()?).map(Some).chain([None]), sender.clone());
            std::thread::Builder::new().spawn(move || answers.for_each(|answer| _ = sender.send((rank, answer))))?;
            crew.sockets.push(ours);
        }
        Ok(crew)
    }

    /// Gives every rank the order. The result is rank 0's once all have succeeded, or else the first failure.
    pub fn ask(&mut self, order: &Value, deadline: Duration) -> Outcome<Value> {
        // A rank that has gone is found below.
        self.sockets.iter().for_each(|socket| _ = post(socket, order));
        let (started, mut results) = (Instant::now(), vec![None; self.sockets.len()]);
        while let Some(late) = results.iter().position(Option::is_none) {
            match self.answers.recv_timeout(deadline.saturating_sub(started.elapsed())) {
                Ok((rank, Some(answer))) => match answer["error"].as_str() {
                    Some(error) if self.sockets.len() == 1 => return Err(error.into()),
                    Some(error) => return Err(format!("rank {rank}: {error}").into()),
                    None => results[rank] = Some(answer["ok"].clone()),
                },
                Ok((rank, None)) => return Err(format!("rank {rank} ended early").into()),
                Err(_) => return Err(format!("rank {late} did not answer within {deadline:?}").into()),
            }
        }
        Ok(results.swap_remove(0).unwrap_or_default())
    }
}

/// A member's side.
pub(super) struct Orders {
    socket: UnixStream,
    orders: Receiver<Value>,
}

impl Orders {
    pub fn open() -> Outcome<Self> {
        let (socket, (sender, orders)) = (UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?), channel());
        let incoming = messages(socket.try_clone()?);
        std::thread::Builder::new().spawn(move || {
            incoming.for_each(move |order| _ = sender.send(order));
            // If the first process has died, nothing else can end a rank that is stuck in NCCL.
            std::thread::sleep(LINGER);
            // SAFETY: it only ends the process, and runs no handler that could wait for the stuck thread.
            unsafe { nix::libc::_exit(1) }
        })?;
        Ok(Self { socket, orders })
    }

    /// `None` once there are no more.
    pub fn next(&self) -> Option<Value> {
        self.orders.recv().ok()
    }

    pub fn answer(&self, outcome: Outcome<Value>) {
        let answer = outcome.map_or_else(|error| json!({ "error": error.to_string() }), |value| json!({ "ok": value }));
        // If nobody listens, there are no more orders either.
        _ = post(&self.socket, &answer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rank 1 of three runs `script`, and the others answer with their rank.
    fn ask(script: &str, deadline: Duration) -> Result<Value, String> {
        let mut command = Command::new("sh");
        let honest = format!(r#"echo "{{\"ok\": ${MEMBER}}}" >&0; read end; exit 0"#);
        command.args(["-c", &format!("read order; if [ ${MEMBER} = 1 ]; then {script}; fi; {honest}")]);
        Crew::with(3, command, |crew| crew.ask(&json!("go"), deadline)).map_err(|error| error.to_string())
    }

    #[test]
    fn an_order_succeeds_only_if_every_rank_does() {
        assert_eq!(ask("true", TIMEOUT), Ok(json!(0)));
        assert_eq!(ask(r#"echo '{"error": "wrong"}' >&0; exit 0"#, TIMEOUT), Err("rank 1: wrong".into()));
        assert_eq!(ask("exit 3", TIMEOUT), Err("rank 1 ended early; rank 1 failed (exit status: 3)".into()));
    }

    #[test]
    fn a_rank_that_hangs_is_killed() {
        let error = ask("exec sleep 600", Duration::from_millis(50)).unwrap_err();
        assert!(error.ends_with("did not answer within 50ms; rank 1 did not end, and was killed"), "{error}");
    }
}
