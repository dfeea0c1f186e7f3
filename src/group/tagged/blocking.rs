//! A group's public calls for tagged messages. Each posts one transfer and waits for it.

use std::sync::Arc;
use std::time::Duration;

use super::{Buffer, Element, Matcher, Transfer};
use crate::{Group, Number, Result};

/// Stopping inside a message ends the group, so a busy machine must not be enough to cause it.
const LEAST_PATIENCE_INSIDE_A_MESSAGE: Duration = Duration::from_secs(1);

impl Group {
    /// Sends to any rank, this one included, for a [`recv_tagged`](Self::recv_tagged) with the same `tag`.
    ///
    /// It waits only once 1 MiB or 16 tagged messages to that rank are unread. The message arrives even if this
    /// process then exits. Timeouts are as for `recv_tagged`.
    pub fn send_tagged<T: Number>(&mut self, to: usize, tag: u64, values: &[T], timeout: Duration) -> Result<()> {
        let (address, len) = (values.as_ptr() as u64, size_of_val(values));
        // SAFETY: `values` is borrowed until the transfer has finished.
        let buffer = unsafe { Buffer::new(address, len, Element::of(T::DTYPE), Box::new(())) }?;
        let matcher = self.matcher()?;
        Borrowing(matcher, matcher.send(buffer, to, tag)?).finish(timeout).map(drop)
    }

    /// Receives the oldest message with this `tag` from the rank `from`, or from any if that is `None`, and
    /// returns its sender. Messages with other tags that are in its way are kept for later.
    ///
    /// The message must have this type and length, where `u8` matches any type. Otherwise the error is
    /// [`Error::Mismatch`](crate::Error::Mismatch), and the message waits for the next receive.
    ///
    /// A call that times out before its message has begun to move may be repeated. Once it has begun, each wait
    /// gets at least a second, and a timeout ends the group.
    ///
    /// ```no_run
    /// # let timeout = std::time::Duration::from_secs(30);
    /// # let mut group = warpring::Group::join("workers", 0, 4, timeout)?;
    /// const LOSS: u64 = 1;
    /// let mut loss = [0.5f32];
    /// if group.rank() == 0 {
    ///     for _ in 1..group.size() {
    ///         let sender = group.recv_tagged(None, LOSS, &mut loss, timeout)?;
    ///         println!("rank {sender} has a loss of {}", loss[0]);
    ///     }
    /// } else {
    ///     group.send_tagged(0, LOSS, &loss, timeout)?;
    /// }
    /// # Ok::<(), warpring::Error>(())
    /// ```
    pub fn recv_tagged<T: Number>(
        &mut self,
        from: Option<usize>,
        tag: u64,
        values: &mut [T],
        timeout: Duration,
    ) -> Result<usize> {
        let (len, address) = (size_of_val(values), values.as_mut_ptr() as u64);
        // SAFETY: `values` is borrowed until the transfer has finished, and any bits are a valid `T`.
        let buffer = unsafe { Buffer::new(address, len, Element::of(T::DTYPE), Box::new(())) }?;
        let matcher = self.matcher()?;
        Borrowing(matcher, matcher.recv(buffer, from, tag, None)?).finish(timeout)
    }

    fn matcher(&mut self) -> Result<&Matcher> {
        let mesh = &self.collectives.mesh;
        mesh.check()?;
        Ok(self.matcher.get_or_insert_with(|| Matcher::new(mesh.clone())))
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
