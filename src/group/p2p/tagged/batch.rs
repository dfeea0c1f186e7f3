//! Sends and receives that move together, so that no order of listing them can deadlock.

use std::time::Duration;

use super::blocking::Borrowing;
use super::{Buffer, Element, Matcher, Transfer, captured};
use crate::group::plan::Span;
use crate::{DType, Error, Gpu, RawStream, Result};

/// A batch's messages are tagged messages with this tag.
const TAG: u64 = 0;

#[derive(Clone, Copy)]
pub struct Message {
    pub is_send: bool,
    pub peer: usize,
    pub span: Span,
    pub dtype: DType,
}

impl Matcher {
    /// Returns once all have moved, or on a GPU once `stream` follows them. A bad argument stops them all.
    ///
    /// # Safety
    /// As for `Communicator::submit`.
    pub(crate) unsafe fn run_batch(
        &self,
        messages: &[Message],
        gpu: Option<(Gpu, &RawStream)>,
        timeout: Duration,
    ) -> Result<()> {
        messages.iter().try_for_each(|message| self.enter(Some(message.peer)).map(drop))?;
        if !Span::are_apart(messages.iter().map(|message| (message.span, !message.is_send)).collect()) {
            return Err(Error::invalid("a receive's buffer overlaps another of its batch"));
        }
        let buffer_of = |&Message { span, dtype, .. }: &Message| {
            // SAFETY: the caller's promise, and the stream follows every mark before this returns.
            let buffer = unsafe { Buffer::new(span.address, span.len, Element::of(dtype)) }?;
            if let Some((gpu, stream)) = gpu { buffer.on_gpu(gpu, stream) } else { Ok(buffer) }
        };
        let buffers = messages.iter().map(buffer_of).collect::<Result<Vec<_>>>()?;
        self.set_timeout(timeout);
        if let (Some((gpu, stream)), true) = (gpu, buffers.first().is_some_and(|buffer| buffer.is_captured)) {
            let shared = self.enter(None)?;
            let transfer =
                |(buffer, it): (_, &Message)| Transfer::new(shared.peers.log(), buffer, Some(it.peer), TAG, it.is_send);
            let transfers = Vec::from_iter(buffers.into_iter().zip(messages).map(transfer));
            transfers.iter().try_for_each(|transfer| captured::check(shared, transfer).map(drop))?;
            return captured::launch(shared, &transfers, gpu, stream);
        }
        let post = |(buffer, it): (_, &Message)| {
            let own_gpu = gpu.map(|(gpu, _)| gpu.ordinal());
            let transfer = if it.is_send {
                self.send(buffer, it.peer, TAG)
            } else {
                self.recv(buffer, Some(it.peer), TAG, own_gpu)
            };
            transfer.map(|transfer| Borrowing::new(self, transfer, gpu.map(|(_, stream)| stream)))
        };
        let posted = buffers.into_iter().zip(messages).map(post).collect::<Result<Vec<_>>>()?;
        let mut outcome = Ok(());
        for transfer in posted {
            // The rest have had as long.
            let is_late = matches!(outcome, Err(Error::TimedOut { .. }));
            match transfer.finish(if is_late { Duration::ZERO } else { timeout }) {
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                finished => outcome = outcome.and(finished.map(drop)),
            }
        }
        outcome
    }
}
