//! Tagged messages in borrowed memory. Each posts one transfer and waits for it.

use std::sync::Arc;
use std::time::Duration;

use super::{Buffer, Element, Matcher, Transfer};
use crate::group::plan::Number;
use crate::{RawStream, Result};

/// Stopping inside a message ends the group, so a busy machine must not be enough to cause it.
const LEAST_PATIENCE_INSIDE_A_MESSAGE: Duration = Duration::from_secs(1);

impl Matcher {
    pub fn send_slice<T: Number>(&self, to: usize, tag: u64, values: &[T], timeout: Duration) -> Result<()> {
        let (address, len) = (values.as_ptr() as u64, size_of_val(values));
        // SAFETY: `values` is borrowed until the transfer has finished.
        let buffer = unsafe { Buffer::new(address, len, Element::of(T::DTYPE)) }?;
        Borrowing::new(self, self.send(buffer, to, tag)?, None).finish(timeout).map(drop)
    }

    /// Gives the sender.
    pub fn recv_slice<T: Number>(
        &self,
        from: Option<usize>,
        tag: u64,
        values: &mut [T],
        timeout: Duration,
    ) -> Result<usize> {
        let (len, address) = (size_of_val(values), values.as_mut_ptr() as u64);
        // SAFETY: `values` is borrowed until the transfer has finished, and any bits are a valid `T`.
        let buffer = unsafe { Buffer::new(address, len, Element::of(T::DTYPE)) }?;
        Borrowing::new(self, self.recv(buffer, from, tag, None)?, None).finish(timeout)
    }
}

/// A transfer on borrowed memory. By the time this is dropped it has finished, and the stream follows it.
pub(super) struct Borrowing<'a> {
    matcher: &'a Matcher,
    transfer: Arc<Transfer>,
    stream: Option<&'a RawStream>,
}

impl<'a> Borrowing<'a> {
    pub fn new(matcher: &'a Matcher, transfer: Arc<Transfer>, stream: Option<&'a RawStream>) -> Self {
        Self { matcher, transfer, stream }
    }

    pub fn finish(mut self, timeout: Duration) -> Result<usize> {
        let (matcher, transfer, stream) = (self.matcher, &self.transfer, self.stream);
        let mut has_finished = matcher.wait(transfer, stream, timeout)?;
        if !has_finished {
            matcher.withdraw(transfer, timeout);
        }
        let patience = timeout.max(LEAST_PATIENCE_INSIDE_A_MESSAGE);
        while !has_finished {
            let pieces_moved = transfer.pieces_moved();
            has_finished = matcher.wait(transfer, stream, patience)?;
            if !has_finished && transfer.pieces_moved() == pieces_moved {
                matcher.time_out(transfer, patience)?;
            }
        }
        self.stream = None;
        transfer.outcome().expect("it has finished").clone()
    }
}

impl Drop for Borrowing<'_> {
    fn drop(&mut self) {
        if self.transfer.outcome().is_none() {
            self.matcher.give_up();
        }
        // A stream that refuses this runs nothing any more.
        _ = self.stream.map(|stream| self.transfer.precede(stream));
    }
}
