//! A name at which one peer can make a connection.

use std::os::fd::RawFd;
use std::sync::Arc;

use super::Connection;
use crate::Result;
use crate::error::During;
use crate::os::{Fd, socket};
use crate::rendezvous::{Acceptor, Claim, HandshakeMessage, Name, Refusal, Request, Watch, Watched, Watcher};

/// The monitor answers the peer, which so need not wait for `try_accept`.
pub(crate) struct ConnectionListener {
    name: String,
    greeter: Watch<Greeter>,
}

struct Greeter {
    acceptor: Acceptor,
    greeting: u64,
    /// The peer's socket, which is not watched since its offers stay unread, and its greeting.
    peer: Option<(Fd, u64)>,
    /// `try_accept` has taken the peer, and the name is about to go.
    is_done: bool,
}

impl ConnectionListener {
    pub fn bind(name: &str, greeting: u64) -> Result<Self> {
        let claim = Claim::take(Name::resolve(name)?)?;
        let greeter = Watch::start(|token| {
            Ok(Greeter { acceptor: Acceptor::open(token, claim, false)?, greeting, peer: None, is_done: false })
        })?;
        Ok(Self { name: name.into(), greeter })
    }

    /// The connection and the peer's greeting, if it has come. The name is free once this is dropped.
    pub fn try_accept(&self) -> Result<Option<(Arc<Connection>, u64)>> {
        let take = |greeter: &mut Greeter| match greeter.peer.take() {
            None => greeter.acceptor.admit_callers().map(|()| None),
            peer => {
                greeter.is_done = true;
                Ok(peer)
            }
        };
        let peer = self.greeter.with(take).unwrap_or(Ok(None)).during(format_args!("accept at `{}`", self.name))?;
        peer.map(|(socket, greeting)| Ok((Connection::over(&self.name, socket)?, greeting))).transpose()
    }
}

impl Greeter {
    fn answer(&mut self, caller: Watched, message: HandshakeMessage) {
        // A peer that gave up and tries again takes the place of its first attempt.
        let is_taken = self.is_done || self.peer.as_ref().is_some_and(|(socket, _)| !socket::is_hung_up(socket));
        match message {
            HandshakeMessage::Greeting(_) if is_taken => _ = HandshakeMessage::Refused(Refusal::HasPeer).send(&caller),
            HandshakeMessage::Greeting(theirs) => {
                if HandshakeMessage::Greeting(self.greeting).send(&caller).is_ok() {
                    self.peer = Some((caller.into_inner(), theirs));
                }
            }
            _ => _ = HandshakeMessage::Refused(Refusal::Garbled).send(&caller),
        }
    }
}

impl Watcher for Greeter {
    fn on_event(&mut self, fd: RawFd) {
        if let Some(Request { caller, message }) = self.acceptor.on_event(fd) {
            self.answer(caller, message);
        }
    }
}
