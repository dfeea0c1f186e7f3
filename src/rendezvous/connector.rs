//! The opener's side of a handshake, and the watch on the connection afterwards.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::attachment::Link;
use super::handshake::Received;
use super::monitor::Watched;
use super::name::LINGER;
use super::{Attachment, HandshakeMessage, Name, Refusal, Role, Shared, Watch, Watcher, lending};
use crate::layout::End;
use crate::memory::{Offer, RingMemory};
use crate::os::{Fd, socket};
use crate::protocol::report_hang_up;
use crate::wait::{self, Sleeper};
use crate::{Error, Result};

/// A creator that is there gets this long to answer, even if the caller's timeout is shorter.
const LEAST_PATIENCE: Duration = Duration::from_millis(500);

pub(crate) fn open(name: &str, role: Role, timeout: Duration) -> Result<Shared> {
    let mut connector = Connector::new(name, timeout)?;
    loop {
        let socket = connector.connect()?;
        let offer = match connector.ask(&socket, HandshakeMessage::Look(role))? {
            Some(HandshakeMessage::Offer(offer)) => offer,
            Some(_) => return Err(connector.out_of_turn()),
            None => continue,
        };
        let memory = RingMemory::import(name, &offer)?;
        memory.note_peer(&socket);
        let is_ours = |end: End| end.is_producer() == (role == Role::Producer) && end.0 < memory.info.geometry.ends();
        let mut answer = connector.ask(&socket, HandshakeMessage::Claim(role))?;
        // The regions that the producer has lent so far come first.
        while let Some(lent) = answer.take_if(|answer| matches!(answer, HandshakeMessage::Lend { .. })) {
            lending::cache(&memory.imports, lent);
            answer = connector.hear(&socket)?;
        }
        match answer {
            Some(HandshakeMessage::Granted(end)) if is_ours(end) => {
                return HangUp::attach(Arc::new(memory), end, socket);
            }
            Some(_) => return Err(connector.out_of_turn()),
            None => {}
        }
    }
}

/// One attempt to reach a name, over as many connections as it takes.
pub(crate) struct Connector {
    pub name: Name,
    timeout: Duration,
    started: Instant,
    retries: Retries,
    first_refused: Option<Instant>,
}

impl Connector {
    pub fn new(name: &str, timeout: Duration) -> Result<Self> {
        let (name, retries) = (Name::resolve(name)?, Retries { attempts: 0 });
        Ok(Self { name, timeout, started: Instant::now(), retries, first_refused: None })
    }

    /// Waits for the name to appear.
    pub fn connect(&mut self) -> Result<Fd> {
        self.connect_while(|| Ok(()))
    }

    /// As `connect`, but an error from `check` ends the wait.
    pub fn connect_while(&mut self, check: impl Fn() -> Result<()>) -> Result<Fd> {
        // A second connection follows a hang-up or a refusal, so it does not come at once.
        let (mut must_rest, left) = (self.retries.attempts > 0, self.time_left());
        let attempt = |retries: &mut Retries| {
            if std::mem::take(&mut must_rest) {
                return Ok(None);
            }
            retries.attempts += 1;
            match socket::connect(&self.name.path) {
                Ok(socket) => Ok(Some(socket)),
                Err(Errno::ENOENT | Errno::ECONNREFUSED | Errno::EAGAIN | Errno::EINTR) => check().map(|()| None),
                Err(Errno::EACCES) => Err(Refusal::OtherUser.error(&self.name.text)),
                Err(errno) => Err(Error::os(format_args!("connect to {:?}", self.name.path), errno)),
            }
        };
        let socket = wait::until(&mut self.retries, left, attempt)?;
        socket.ok_or_else(|| self.timed_out(format!("waiting for it to be created at {:?}", self.name.path)))
    }

    /// The answer to `question`, or `None` if it is worth connecting again.
    pub fn ask(&mut self, socket: &Fd, question: HandshakeMessage<&Offer, &Fd>) -> Result<Option<HandshakeMessage>> {
        match question.send(socket) {
            // A refusal may be waiting all the same.
            Ok(()) | Err(Errno::EPIPE | Errno::ECONNRESET) => {}
            Err(errno) => return Err(Error::os("send a handshake", errno)),
        }
        self.hear(socket)
    }

    fn hear(&mut self, socket: &Fd) -> Result<Option<HandshakeMessage>> {
        let hear = |_: &mut UntilReadable| {
            let received = HandshakeMessage::recv(socket, &self.name.text)?;
            Ok::<_, Error>((!matches!(received, Received::Nothing)).then_some(received))
        };
        match wait::until(&mut UntilReadable(socket), self.time_left().max(LEAST_PATIENCE), hear)? {
            None | Some(Received::Nothing) => Err(self.timed_out("waiting for its creator to answer".into())),
            Some(Received::HangUp) => Ok(None),
            Some(Received::Message(HandshakeMessage::Refused(refusal))) => self.refused(refusal),
            Some(Received::Message(message)) => Ok(Some(message)),
        }
    }

    fn time_left(&self) -> Duration {
        self.timeout.saturating_sub(self.started.elapsed())
    }

    fn refused(&mut self, refusal: Refusal) -> Result<Option<HandshakeMessage>> {
        let is_recent = self.first_refused.get_or_insert_with(Instant::now).elapsed() < LINGER;
        let has_time = self.started.elapsed() + Duration::from_millis(50) < self.timeout;
        if refusal.may_pass() && is_recent && has_time { Ok(None) } else { Err(refusal.error(&self.name.text)) }
    }

    pub fn out_of_turn(&self) -> Error {
        Error::corrupt(&self.name.text, "a handshake message out of turn")
    }

    fn timed_out(&self, detail: String) -> Error {
        Error::timed_out(&self.name.text, self.timeout, detail)
    }
}

/// Nothing announces a name, so the pauses between attempts grow to 16 ms.
struct Retries {
    attempts: u32,
}

impl Sleeper for Retries {
    fn pace(&mut self, _: Duration) -> Option<Duration> {
        Some(Duration::from_micros(250 << self.attempts.min(6)))
    }

    fn sleep(&mut self, limit: Duration) {
        std::thread::sleep(limit);
    }
}

struct UntilReadable<'a>(&'a Fd);

impl Sleeper for UntilReadable<'_> {
    fn pace(&mut self, _: Duration) -> Option<Duration> {
        Some(Duration::MAX)
    }

    fn sleep(&mut self, limit: Duration) {
        self.0.wait_readable(limit);
    }
}

/// Tells one end that its peer's process is gone.
pub(crate) struct HangUp {
    socket: Option<Watched>,
    memory: Arc<RingMemory>,
    end: End,
}

impl HangUp {
    pub fn attach(memory: Arc<RingMemory>, end: End, socket: Fd) -> Result<Shared> {
        let watch = Watch::start(|token| Ok(Self { socket: Some(token.watch(socket)?), memory: memory.clone(), end }))?;
        Ok(Attachment::new(memory, end, Link::Connector(watch)))
    }

    pub(super) fn send(&self, message: &HandshakeMessage<&Offer, &Fd>) -> Result<()> {
        self.socket.iter().try_for_each(|socket| lending::send(&self.memory.info.name, socket, message))
    }
}

impl Watcher for HangUp {
    fn on_event(&mut self, _: RawFd) {
        let ends = [self.end, self.end.peer()];
        if self.socket.take_if(|socket| lending::read_to_hang_up(socket, &self.memory, ends)).is_some() {
            report_hang_up(&*self.memory, self.end);
        }
    }
}
