//! A name's listening socket, and the callers who have not finished their handshake.

use std::collections::VecDeque;
use std::os::fd::RawFd;

use nix::errno::Errno;

use super::Claim;
use super::handshake::{HandshakeMessage, Received, Refusal};
use super::monitor::{Token, Watched};
use crate::Result;
use crate::os::socket;

/// Past this many silent callers the oldest is dropped, so they cannot use up descriptors.
const MOST_CALLERS: usize = 256;

pub(crate) struct Acceptor {
    token: Token,
    any_user: bool,
    callers: VecDeque<Watched>,
    // The socket closes first: the claim removes only a socket that nobody serves.
    listening: Watched,
    _claim: Claim,
}

pub(crate) struct Request {
    pub caller: Watched,
    pub message: HandshakeMessage,
}

impl Acceptor {
    pub fn open(token: &Token, claim: Claim, any_user: bool) -> Result<Self> {
        let listening = token.watch_edges(claim.listen(any_user)?)?;
        Ok(Self { token: token.clone(), any_user, callers: VecDeque::new(), listening, _claim: claim })
    }

    /// Takes a caller out if it has said something that makes sense. `keep` puts it back.
    pub fn on_event(&mut self, fd: RawFd) -> Option<Request> {
        let index = self.callers.iter().position(|caller| caller.raw() == fd);
        let request = index.and_then(|index| self.callers.remove(index)).and_then(|caller| self.hear(caller));
        // On every event, since a descriptor may have come free after an `accept` that lacked one.
        _ = self.admit_callers();
        request
    }

    /// Starts to listen to every new caller. The error is a shortage, such as of descriptors.
    pub fn admit_callers(&mut self) -> nix::Result<()> {
        loop {
            let caller = match socket::accept(&self.listening) {
                Err(Errno::EAGAIN | Errno::EINTR | Errno::ECONNABORTED) => return Ok(()),
                accepted => accepted?,
            };
            if !self.any_user && !socket::is_same_user(&caller) {
                _ = HandshakeMessage::Refused(Refusal::OtherUser).send(&caller);
            } else if let Ok(caller) = self.token.watch(caller) {
                self.keep(caller);
            }
        }
    }

    pub fn keep(&mut self, caller: Watched) {
        if self.callers.len() == MOST_CALLERS {
            self.callers.pop_front();
        }
        self.callers.push_back(caller);
    }

    fn hear(&mut self, caller: Watched) -> Option<Request> {
        match HandshakeMessage::recv(&caller, "") {
            Ok(Received::Message(message)) => return Some(Request { caller, message }),
            Ok(Received::Nothing) => self.keep(caller),
            Ok(Received::HangUp) => {}
            // A caller with another layout learns ours from the answer.
            Err(_) => _ = HandshakeMessage::Refused(Refusal::Garbled).send(&caller),
        }
        None
    }
}
