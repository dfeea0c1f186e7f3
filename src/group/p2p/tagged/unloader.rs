//! Giving a receive a message that was set aside.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::copier::{Copier, Location};
use super::driver::{Caller, Mover};
use super::posted::{Route, Unexpected};
use super::shared::Shared;
use super::transfer::Transfer;
use crate::os::lock;
use crate::{Error, Result};

/// The receive fits. Host memory is filled at once. GPU memory may still be in use, so that is left to the `Unloader`.
pub(super) fn deliver(shared: &Arc<Shared>, receive: Arc<Transfer>, mut message: Unexpected) {
    if let Some(send) = message.lent.take() {
        match shared.own_route.hand_over(&send, &receive) {
            Ok(None) => return receive.finish(Ok(message.source)),
            Ok(Some(bytes)) => message.bytes = bytes,
            Err(error) => return [send, receive].iter().for_each(|transfer| transfer.finish(Err(error.clone()))),
        }
    }
    if receive.buffer.start.gpu.is_none() {
        return receive.finish(fill(&mut Copier::default(), &receive, &message));
    }
    receive.is_unloading.store(true, Relaxed);
    let mut posted = lock(&shared.posted);
    if let Some(error) = &posted.why_closed {
        return receive.finish(Err(error.clone()));
    }
    posted.unloads.push_back((receive, Arc::new(message)));
    drop(posted);
    shared.driver(Route::Unexpected).wake(shared);
}

/// The receive fits the message, is ready, and has not finished.
fn fill(copier: &mut Copier, receive: &Transfer, message: &Unexpected) -> Result<usize> {
    let (to, len) = (receive.buffer.start, receive.buffer.len);
    assert_eq!(len, message.bytes.len());
    // SAFETY: a receive's memory is ours until it finishes, and the lengths are equal.
    unsafe { copier.copy(to.gpu, to, Location::of(&message.bytes), len) }.map(|()| message.source)
}

#[derive(Default)]
pub(super) struct Unloader(Copier);

impl Mover for Unloader {
    fn step(&mut self, shared: &Arc<Shared>, patience: Duration, _: Option<Caller>) -> Result<bool> {
        let Some((receive, message)) = lock(&shared.posted).unloads.front().cloned() else { return Ok(false) };
        if !receive.buffer.wait_until_ready(patience)? {
            return Ok(false);
        }
        receive.finish(fill(&mut self.0, &receive, &message));
        lock(&shared.posted).unloads.pop_front();
        Ok(true)
    }

    fn stop(&mut self, _: &Shared, _: &Error, _: bool) {
        self.0 = Copier::default();
    }
}
