//! One send or receive, from its posting to its outcome.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::buffer::Buffer;
use crate::group::log::{Act, Log, Open};
use crate::os::{Bell, lock};
use crate::stream::{Marking, Progress};
use crate::{RawStream, Result, wait};

/// A send or a receive that has been posted.
pub struct Transfer {
    pub(super) buffer: Buffer,
    /// `None` for a receive from any rank.
    pub(super) peer: Option<usize>,
    pub(super) tag: u64,
    pub(super) is_send: bool,
    /// Its message had been set aside, so nothing that is still in a ring concerns it.
    pub(super) is_unloading: AtomicBool,
    /// Its caller's stream is about to wait for it.
    pub(super) is_awaited: AtomicBool,
    /// Some of it is on a stream.
    pub(super) is_queued: AtomicBool,
    /// What a send to this rank held, if it had to finish before its receive was posted.
    pub(super) copy: Mutex<Vec<u8>>,
    pieces_moved: AtomicUsize,
    outcome: OnceLock<Result<usize>>,
    finished: Bell,
    /// `None` if it is captured.
    entry: Option<Open>,
}

impl Transfer {
    pub(super) fn new(log: &Log, buffer: Buffer, peer: Option<usize>, tag: u64, is_send: bool) -> Arc<Self> {
        let (is_unloading, is_awaited, is_queued, copy, pieces_moved, outcome, finished) = Default::default();
        let mut transfer = Self {
            buffer,
            peer,
            tag,
            is_send,
            is_unloading,
            is_awaited,
            is_queued,
            copy,
            pieces_moved,
            outcome,
            finished,
            entry: None,
        };
        transfer.entry = (!transfer.is_captured()).then(|| log.begin(transfer.act()));
        transfer.into()
    }

    #[inline]
    pub(super) fn act(&self) -> Act {
        // PyTorch's tags are signed.
        Act::transfer(self.is_send, self.peer, self.tag as i64, self.buffer.len)
    }

    /// The rank at its other end, or why it failed. `None` until it has finished, which on a GPU means that it is queued.
    #[inline]
    pub fn outcome(&self) -> Option<&Result<usize>> {
        self.outcome.get()
    }

    /// Says whether it has finished.
    #[inline]
    pub(super) fn wait(&self, timeout: Duration) -> Result<bool> {
        Ok(self.outcome().is_some()
            || wait::until(&mut self.finished.sleeper(), timeout, |_| Result::<_>::Ok(self.outcome()))?.is_some())
    }

    /// Drops its buffer's owner, if it has finished. A route's thread may keep the transfer for longer.
    pub fn let_go(&self) {
        let _owner = lock(&self.buffer.owner).take_if(|_| self.outcome().is_some());
    }

    /// Work on its memory has just been queued on `stream`.
    #[inline]
    pub fn note_queued(&self, stream: &RawStream) -> Result<()> {
        self.is_queued.store(true, Relaxed);
        self.buffer.move_mark(stream)
    }

    /// Gives `call` that stream, on which it queues a piece and so moves the mark.
    #[inline]
    pub(super) fn queue(&self, stream: &RawStream, call: impl FnOnce(&Marking) -> Result<()>) -> Result<()> {
        self.is_queued.store(true, Relaxed);
        call(&Marking(stream, self.buffer.mark.as_ref().expect("it is on a GPU")))?;
        self.buffer.note_mark_on(stream)
    }

    /// Puts `stream` behind what has been queued for it.
    #[inline]
    pub(super) fn precede(&self, stream: &RawStream) -> Result<()> {
        let Some(mark) = self.queued_mark() else { return Ok(()) };
        // An event of a capture means nothing after it.
        if self.is_captured() && !mark.gpu().enter().and_then(|_entered| stream.raw().is_capturing())? {
            return Ok(());
        }
        self.buffer.precede(stream)
    }

    #[inline]
    pub(super) fn queued_mark(&self) -> Option<&Progress> {
        self.buffer.mark.as_ref().filter(|_| self.is_queued.load(Relaxed))
    }

    #[inline]
    pub fn is_captured(&self) -> bool {
        self.buffer.is_captured
    }

    /// No step may touch its memory after this. The first outcome stands.
    pub(super) fn finish(&self, outcome: Result<usize>) {
        _ = self.outcome.set(outcome);
        self.finished.ring();
        self.entry.iter().for_each(Open::finish);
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
