//! Messages from a rank to itself. One on a GPU stays where it is until its receive comes, and is then copied once.

use std::sync::Mutex;
use std::time::Duration;

use super::copier::{Copier, Location, zeroed_bytes};
use super::transfer::Transfer;
use crate::memory::Part;
use crate::os::lock;
use crate::stream::copy_part;
use crate::{RawStream, Result};

/// Its lock decides between setting a send aside and handing it over.
#[derive(Default)]
pub(super) struct OwnRoute(Mutex<Copier>);

impl OwnRoute {
    /// Finishes a send by copying it to the host, if it is ready within `timeout`.
    pub fn set_aside(&self, send: &Transfer, timeout: Duration) -> Result<()> {
        if send.outcome().is_none() && send.buffer.wait_until_ready(timeout)? {
            let copier = &mut *lock(&self.0);
            if send.outcome().is_none() {
                let (from, mut bytes) = (send.buffer.start, zeroed_bytes(send.buffer.len)?);
                // SAFETY: the send has not finished, and `bytes` is as long as it.
                unsafe { copier.copy(from.gpu, Location::of_mut(&mut bytes), from, send.buffer.len) }?;
                *lock(&send.copy) = bytes;
                send.finish(Ok(send.peer.unwrap_or_default()));
            }
        }
        Ok(())
    }

    /// Queues the copy into a receive that fits, or else gives the message's bytes. The send has then finished.
    pub fn hand_over(&self, send: &Transfer, receive: &Transfer) -> Result<Option<Vec<u8>>> {
        let mut copier = lock(&self.0);
        if let (None, Some(sent), Some(wanted)) = (send.outcome(), &send.buffer.mark, &receive.buffer.mark)
            && sent.gpu() == wanted.gpu()
        {
            // SAFETY: the copier keeps it.
            let stream = unsafe { RawStream::new(copier.stream_on(sent.gpu())?.0.cast()) };
            sent.precede(&stream).and_then(|()| wanted.precede(&stream))?;
            // SAFETY: both marks follow the copy.
            let queued = unsafe { queue_copy(send, receive, &stream) };
            queued.and(send.note_queued(&stream)).and(receive.note_queued(&stream))?;
            send.finish(Ok(send.peer.unwrap_or_default()));
            return Ok(None);
        }
        drop(copier);
        crate::wait::interrupt::uninterrupted(|| self.set_aside(send, Duration::MAX))?;
        send.outcome().cloned().transpose().map(|_| Some(std::mem::take(&mut *lock(&send.copy))))
    }
}

/// # Safety
/// The two must be on one GPU and of one length, and their memory valid until the copy has run.
pub(super) unsafe fn queue_copy(send: &Transfer, receive: &Transfer, stream: &RawStream) -> Result<()> {
    let [from, to] = [send, receive].map(|it| Part::Device { address: it.buffer.start.address, len: it.buffer.len });
    // SAFETY: the caller's promise.
    unsafe { copy_part(send.buffer.start.gpu, stream, from, to) }
}
