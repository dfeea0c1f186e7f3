//! Giving a receive a message that was set aside.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::board::{Route, SetAside};
use super::copier::{Copier, Location};
use super::driver::Mover;
use super::postbox::Office;
use super::transfer::Transfer;
use crate::os::lock;
use crate::{Error, Result};

pub(super) fn zeroed_bytes(len: usize) -> Result<Vec<u8>> {
    let reason = || "the allocator refused them, for a message that no receive has asked for yet".into();
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory {
        bytes: len as u64,
        kind: "host",
        reason: reason(),
    })
}

/// The receive fits. Host memory is filled at once. GPU memory may still be in use, so that is left to the `Unloader`.
pub(super) fn deliver(office: &Arc<Office>, receive: Arc<Transfer>, message: SetAside) {
    if receive.buffer.start.gpu.is_none() {
        return receive.finish(fill(&mut Copier::default(), &receive, &message));
    }
    receive.is_unloading.store(true, Relaxed);
    let mut board = lock(&office.board);
    if let Some(error) = &board.why_closed {
        return receive.finish(Err(error.clone()));
    }
    board.unloads.push_back((receive, Arc::new(message)));
    drop(board);
    office.driver(Route::Aside).wake(office);
}

/// The receive fits the message, is ready, and has not finished.
fn fill(copier: &mut Copier, receive: &Transfer, message: &SetAside) -> Result<usize> {
    let (to, len) = (receive.buffer.start, receive.buffer.len);
    assert_eq!(len, message.bytes.len());
    // SAFETY: a receive's memory is ours until it finishes, and the lengths are equal.
    unsafe { copier.copy(to.gpu, to, Location::of(&message.bytes), len) }.map(|()| message.source)
}

#[derive(Default)]
pub(super) struct Unloader(Copier);

impl Mover for Unloader {
    fn step(&mut self, office: &Arc<Office>, patience: Duration) -> Result<bool> {
        let Some((receive, message)) = lock(&office.board).unloads.front().cloned() else { return Ok(false) };
        if !receive.buffer.wait_until_ready(patience)? {
            return Ok(false);
        }
        receive.finish(fill(&mut self.0, &receive, &message));
        lock(&office.board).unloads.pop_front();
        Ok(true)
    }

    fn stop(&mut self, _: &Office, _: &Error, _: bool) {
        self.0 = Copier::default();
    }
}
