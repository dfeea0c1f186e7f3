//! One send or receive, from its posting to its outcome.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::buffer::Buffer;
use crate::os::{Bell, lock};
use crate::{Result, wait};

/// A send or a receive that has been posted.
pub struct Transfer {
    pub(super) buffer: Buffer,
    /// `None` for a receive from any rank.
    pub(super) peer: Option<usize>,
    pub(super) tag: u64,
    pub(super) is_send: bool,
    /// Its message had been set aside, so nothing that is still in a ring concerns it.
    pub(super) is_unloading: AtomicBool,
    pieces_moved: AtomicUsize,
    outcome: OnceLock<Result<usize>>,
    finished: Bell,
}

impl Transfer {
    pub(super) fn new(buffer: Buffer, peer: Option<usize>, tag: u64, is_send: bool) -> Arc<Self> {
        let (is_unloading, pieces_moved, outcome, finished) = Default::default();
        Arc::new(Self { buffer, peer, tag, is_send, is_unloading, pieces_moved, outcome, finished })
    }

    /// The rank at its other end, or why it failed. `None` until it has finished.
    #[inline]
    pub fn outcome(&self) -> Option<&Result<usize>> {
        self.outcome.get()
    }

    /// Says whether it has finished. Unlike `Matcher::wait`, this moves nothing and watches no other rank.
    #[inline]
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        Ok(self.outcome().is_some()
            || wait::until(&mut self.finished.sleeper(), timeout, |_| Result::<_>::Ok(self.outcome()))?.is_some())
    }

    /// Drops its buffer's owner, if it has finished. A route's thread may keep the transfer for longer.
    pub fn let_go(&self) {
        let _owner = lock(&self.buffer.owner).take_if(|_| self.outcome().is_some());
    }

    /// Nothing may touch its memory after this. The first outcome stands.
    pub(super) fn finish(&self, outcome: Result<usize>) {
        _ = self.outcome.set(outcome);
        self.finished.ring();
    }

    pub(super) fn count_piece(&self) {
        self.pieces_moved.fetch_add(1, Relaxed);
    }

    pub(super) fn pieces_moved(&self) -> usize {
        self.pieces_moved.load(Relaxed)
    }

    pub(super) fn needs_its_route(&self) -> bool {
        self.outcome().is_none() && !self.is_unloading.load(Relaxed)
    }
}
