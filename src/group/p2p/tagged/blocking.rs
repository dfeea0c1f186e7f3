//! Tagged messages in borrowed memory. Each posts one transfer and waits for it.

use std::sync::Arc;
use std::time::Duration;

use super::{Buffer, Element, Matcher, Transfer};
use crate::Result;
use crate::group::plan::Number;

/// Stopping inside a message ends the group, so a busy machine must not be enough to cause it.
const LEAST_PATIENCE_INSIDE_A_MESSAGE: Duration = Duration::from_secs(1);

impl Matcher {
    pub fn send_slice<T: Number>(&self, to: usize, tag: u64, values: &[T], timeout: Duration) -> Result<()> {
        let (address, len) = (values.as_ptr() as u64, size_of_val(values));
        // SAFETY: `values` is borrowed until the transfer has finished.
        let buffer = unsafe { Buffer::new(address, len, Element::of(T::DTYPE), Box::new(())) }?;
        Borrowing(self, self.send(buffer, to, tag)?).finish(timeout).map(drop)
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
        let buffer = unsafe { Buffer::new(address, len, Element::of(T::DTYPE), Box::new(())) }?;
        Borrowing(self, self.recv(buffer, from, tag, None)?).finish(timeout)
    }
}

/// A transfer on borrowed memory. It has finished by the time this is dropped, whatever happens.
struct Borrowing<'a>(&'a Matcher, Arc<Transfer>);

impl Borrowing<'_> {
    fn finish(self, timeout: Duration) -> Result<usize> {
        let Self(matcher, transfer) = &self;
        if !matcher.wait(transfer, timeout)? {
            matcher.withdraw(transfer, timeout);
        }
        let patience = timeout.max(LEAST_PATIENCE_INSIDE_A_MESSAGE);
        loop {
            if let Some(outcome) = transfer.outcome() {
                return outcome.clone();
            }
            let pieces_moved = transfer.pieces_moved();
            if !matcher.wait(transfer, patience)? && transfer.pieces_moved() == pieces_moved {
                matcher.time_out(transfer, patience)?;
            }
        }
    }
}

impl Drop for Borrowing<'_> {
    fn drop(&mut self) {
        if self.1.outcome().is_none() {
            self.0.abort();
        }
    }
}
