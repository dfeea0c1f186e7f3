//! What has been posted, and which message meets which receive.
//!
//! Between two ranks, the messages of one tag meet its receives in order. A message stays in its ring until
//! it is asked for, unless a receive waits for one behind it. Only then is it set aside.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::Arc;

use super::buffer::Element;
use super::peers::Peers;
use super::transfer::Transfer;
use crate::Error;
use crate::error::Id;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    To(usize),
    From(usize),
    /// From the messages that were set aside, into GPU memory.
    Unexpected,
}

/// A whole message in this process's own memory.
pub(super) struct Unexpected {
    pub source: usize,
    pub tag: u64,
    pub element: Element,
    pub bytes: Vec<u8>,
    /// In place of the bytes, a send from this rank's GPU to itself.
    pub lent: Option<Arc<Transfer>>,
}

impl Unexpected {
    fn len(&self) -> usize {
        self.lent.as_ref().map_or(self.bytes.len(), |send| send.buffer.len)
    }
}

/// A queue for each key. Every value has a ticket, so that the oldest under several keys can be found.
struct Keyed<K, V> {
    by_key: HashMap<K, VecDeque<(u64, V)>>,
    tickets: u64,
}

impl<K: Hash + Eq + Copy, V> Keyed<K, V> {
    fn new() -> Self {
        Self { by_key: HashMap::new(), tickets: 0 }
    }

    fn push(&mut self, key: K, value: V) {
        self.tickets += 1;
        self.by_key.entry(key).or_default().push_back((self.tickets, value));
    }

    /// The key of the oldest value under `keys`, and that value.
    fn oldest(&self, keys: impl IntoIterator<Item = K>) -> Option<(K, &V)> {
        let first = |key| Some((key, self.by_key.get(&key)?.front()?));
        keys.into_iter().filter_map(first).min_by_key(|(_, (ticket, _))| ticket).map(|(key, (_, value))| (key, value))
    }

    fn remove_first(&mut self, key: K, is_wanted: impl Fn(&V) -> bool) -> Option<V> {
        let Entry::Occupied(mut queue) = self.by_key.entry(key) else { return None };
        let index = queue.get().iter().position(|(_, value)| is_wanted(value))?;
        let (_, value) = queue.get_mut().remove(index)?;
        if queue.get().is_empty() {
            queue.remove();
        }
        Some(value)
    }
}

#[derive(Default)]
struct Peer {
    /// The first may be on its way.
    sends: VecDeque<Arc<Transfer>>,
    /// How many waiting receives name it.
    receives: usize,
    /// Part of a message has come from it, and the rest has a place to go.
    is_mid_message: bool,
    why_sending_ended: Option<Error>,
    why_receiving_ended: Option<Error>,
}

pub(super) struct Posted {
    peers: Vec<Peer>,
    /// By source, where `None` is any, and tag.
    receives: Keyed<(Option<usize>, u64), Arc<Transfer>>,
    receives_from_any: usize,
    unexpected: Keyed<(usize, u64), Unexpected>,
    /// Receives into GPU memory whose messages had been set aside.
    pub unloads: VecDeque<(Arc<Transfer>, Arc<Unexpected>)>,
    /// Why nothing more can be posted or received.
    pub why_closed: Option<Error>,
    /// Not even the queued sends go on.
    pub is_stopped: bool,
    /// Where this rank would have a GPU ring.
    pub gpu: Option<usize>,
}

impl Posted {
    pub fn new(size: usize) -> Self {
        Self {
            peers: (0..size).map(|_| Peer::default()).collect(),
            receives: Keyed::new(),
            receives_from_any: 0,
            unexpected: Keyed::new(),
            unloads: VecDeque::new(),
            why_closed: None,
            is_stopped: false,
            gpu: None,
        }
    }

    pub fn why_stopped(&self) -> Option<Error> {
        self.why_closed.clone().filter(|_| self.is_stopped)
    }

    pub fn has_work(&self, route: Route) -> bool {
        match route {
            Route::To(peer) => !self.is_stopped && !self.peers[peer].sends.is_empty(),
            _ if self.why_closed.is_some() => false,
            Route::From(peer) => {
                self.peers[peer].why_receiving_ended.is_none()
                    && (self.peers[peer].is_mid_message || self.awaits_any_from(peer))
            }
            Route::Unexpected => !self.unloads.is_empty(),
        }
    }

    /// Whether some receive that no message has met could be met from `peer`.
    pub fn awaits_any_from(&self, peer: usize) -> bool {
        self.peers[peer].receives + self.receives_from_any > 0
    }

    /// Says whether no other send is ahead of it.
    pub fn post_send(&mut self, to: usize, send: &Arc<Transfer>) -> Result<bool, Error> {
        let peer = &mut self.peers[to];
        self.why_closed.as_ref().or(peer.why_sending_ended.as_ref()).cloned().map_or(Ok(()), Err)?;
        peer.sends.push_back(send.clone());
        Ok(peer.sends.len() == 1)
    }

    pub fn next_send(&self, to: usize) -> Option<Arc<Transfer>> {
        self.peers[to].sends.front().cloned()
    }

    pub fn retire_send(&mut self, to: usize) {
        self.peers[to].sends.pop_front();
    }

    /// Gives its message if that has been set aside. Otherwise the receive now waits.
    pub fn post_receive(&mut self, peers: &Peers, receive: &Arc<Transfer>) -> Result<Option<Unexpected>, Error> {
        self.why_closed.clone().map_or(Ok(()), Err)?;
        let sources = receive.peer.map_or(0..self.peers.len(), |source| source..source + 1);
        if let Some((key, message)) = self.unexpected.oldest(sources.map(|source| (source, receive.tag))) {
            peers.require_fit(receive, message.source, &message.element, message.len())?;
            return Ok(self.unexpected.remove_first(key, |_| true));
        }
        self.why_hopeless(receive.peer).map_or(Ok(()), Err)?;
        self.receives.push((receive.peer, receive.tag), receive.clone());
        *self.count_of(receive.peer) += 1;
        Ok(None)
    }

    /// The oldest receive that wants such a message. Those before it that do not fit fail, and take nothing.
    pub fn claim(
        &mut self,
        peers: &Peers,
        (source, tag): (usize, u64),
        element: &Element,
        len: usize,
    ) -> Option<Arc<Transfer>> {
        loop {
            let (key, _) = self.receives.oldest([(Some(source), tag), (None, tag)])?;
            let receive = self.receives.remove_first(key, |_| true)?;
            *self.count_of(receive.peer) -= 1;
            match peers.require_fit(&receive, source, element, len) {
                Ok(()) => return Some(receive),
                Err(mismatch) => receive.finish(Err(mismatch)),
            }
        }
    }

    /// Gives the message back with its receive, if one was posted while it was being copied.
    pub fn keep(&mut self, peers: &Peers, message: Unexpected) -> Option<(Arc<Transfer>, Unexpected)> {
        if let Some(receive) = self.claim(peers, (message.source, message.tag), &message.element, message.len()) {
            return Some((receive, message));
        }
        self.unexpected.push((message.source, message.tag), message);
        None
    }

    /// Takes back a queued send, or a receive that no message has met. Says whether it was either.
    pub fn withdraw(&mut self, transfer: &Arc<Transfer>) -> bool {
        let is_it = |other: &Arc<Transfer>| Arc::ptr_eq(other, transfer);
        if let (true, Some(to)) = (transfer.is_send, transfer.peer) {
            let sends = &mut self.peers[to].sends;
            return sends.iter().position(is_it).and_then(|index| sends.remove(index)).is_some();
        }
        let found = self.receives.remove_first((transfer.peer, transfer.tag), is_it);
        found.inspect(|receive| *self.count_of(receive.peer) -= 1).is_some()
    }

    pub fn set_mid_message(&mut self, source: usize, is_mid_message: bool) {
        self.peers[source].is_mid_message = is_mid_message;
    }

    /// Fails what waits on the route, and all that is posted to it later. No step on it may be in progress.
    pub fn end(&mut self, route: Route, error: &Error) {
        match route {
            Route::To(peer) => {
                let Peer { sends, why_sending_ended, .. } = &mut self.peers[peer];
                let error = why_sending_ended.get_or_insert_with(|| error.clone());
                sends.drain(..).for_each(|send| send.finish(Err(error.clone())));
            }
            Route::From(peer) => {
                self.peers[peer].why_receiving_ended.get_or_insert_with(|| error.clone());
                self.fail_hopeless_receives();
            }
            Route::Unexpected => self.unloads.drain(..).for_each(|(receive, _)| receive.finish(Err(error.clone()))),
        }
    }

    /// Fails every waiting receive. The first reason stands, and is returned.
    pub fn close(&mut self, error: Error) -> Error {
        let error = self.why_closed.get_or_insert(error).clone();
        self.fail_hopeless_receives();
        let unexpected = std::mem::replace(&mut self.unexpected, Keyed::new()).by_key.into_values().flatten();
        unexpected.filter_map(|(_, message)| message.lent).for_each(|send| send.finish(Err(error.clone())));
        error
    }

    fn fail_hopeless_receives(&mut self) {
        for (key, queue) in std::mem::take(&mut self.receives.by_key) {
            let Some(error) = self.why_closed.clone().or_else(|| self.why_hopeless(key.0)) else {
                self.receives.by_key.insert(key, queue);
                continue;
            };
            *self.count_of(key.0) -= queue.len();
            queue.iter().for_each(|(_, receive)| receive.finish(Err(error.clone())));
        }
    }

    /// A receive from any rank fails with the first that fails, or once all the others have left.
    fn why_hopeless(&self, source: Option<usize>) -> Option<Error> {
        if let Some(source) = source {
            return self.peers[source].why_receiving_ended.clone();
        }
        let ended = || self.peers.iter().filter_map(|peer| peer.why_receiving_ended.as_ref());
        let mut reason = ended().find(|error| !matches!(error, Error::Closed { .. })).cloned();
        if let (None, Some(Error::Closed { ring, title, .. })) =
            (&reason, ended().nth(self.peers.len().checked_sub(2)?))
        {
            reason = Some(Error::Closed {
                ring: ring.clone(),
                peer: "every other rank".into(),
                rank: None,
                id: Id::NONE,
                title: title.clone(),
            });
        }
        reason
    }

    fn count_of(&mut self, source: Option<usize>) -> &mut usize {
        source.map_or(&mut self.receives_from_any, |source| &mut self.peers[source].receives)
    }
}
