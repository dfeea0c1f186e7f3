//! The queue as Rust programs see it.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Item, NAME, QueueFile, QueueHandle};
use crate::memory::Part;
use crate::{Error, Header, Message, Readiness, Result, Value};

/// A queue in host memory, for any number of putters and getters. Each item goes to one getter.
///
/// Any of them may be killed or stopped in any call, and the others go on. A getter that dies loses at most the item
/// that it had taken. Items outlive their putter, for as long as some process has the queue.
///
/// Threads can share one `Queue`. Another process, a forked child too, [opens](Self::open) a copy of its descriptor.
///
/// ```
/// # use std::os::fd::AsFd;
/// # let timeout = std::time::Duration::from_secs(5);
/// let jobs = warpring::Queue::bounded(100)?;
/// jobs.put(b"resize", timeout)?;
///
/// // Usually in another process, which may have got the descriptor as its standard input.
/// let theirs = warpring::Queue::open(jobs.as_fd().try_clone_to_owned()?)?;
/// assert_eq!(&*theirs.get(timeout)?, b"resize");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Queue(Arc<QueueHandle>);

impl Queue {
    /// An empty queue, whose puts never wait.
    pub fn unbounded() -> Result<Self> {
        Self::of(QueueFile::create(0)?)
    }

    /// An empty queue in which at most `items` can wait.
    pub fn bounded(items: usize) -> Result<Self> {
        if items == 0 {
            return Err(Error::invalid("a bounded queue needs room for at least one item"));
        }
        Self::of(QueueFile::create(items as u64)?)
    }

    /// The queue that has this descriptor.
    pub fn open(descriptor: OwnedFd) -> Result<Self> {
        Self::of(QueueFile::open(descriptor)?)
    }

    fn of(file: QueueFile) -> Result<Self> {
        QueueHandle::new(file.into(), None).map(|holder| Self(holder.into()))
    }

    /// How many items wait.
    pub fn len(&self) -> Result<usize> {
        Ok(self.0.len()? as usize)
    }

    /// Whether none does.
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.0.len()? == 0)
    }

    /// Adds a copy of `bytes`. It waits only while a bounded queue is full.
    ///
    /// If every process that has called `get` has gone, it waits 5 seconds for another, and then fails with
    /// [`Error::PeerDied`].
    pub fn put(&self, bytes: &[u8], timeout: Duration) -> Result<()> {
        self.put_value(&Value::Array(0), &[(Header::bytes(bytes.len()), bytes)], timeout)
    }

    /// As [`put`](Self::put), for a value and its arrays.
    pub fn put_value(&self, value: &Value, arrays: &[(Header, &[u8])], timeout: Duration) -> Result<()> {
        let message = value.pack_bytes(arrays)?;
        // SAFETY: the parts are the borrowed arrays, and the message's own manifest.
        let is_put = unsafe { self.0.put(&message, &[], timeout) }?;
        is_put.then_some(()).ok_or_else(|| timed_out(timeout, "waiting for room"))
    }

    /// Takes the oldest item. One that is more than a single array is refused, and stays.
    pub fn get(&self, timeout: Duration) -> Result<Message> {
        let is_one_array = |item: &Item| match item.message.is_container() {
            true => Err(Error::invalid("the next item is a value of several parts; take it with `get_value`")),
            false => Ok(()),
        };
        Ok(self.take(timeout, is_one_array)?.1.remove(0))
    }

    /// Takes the oldest item as a value and its arrays. An item of one array is `Value::Array(0)`.
    pub fn get_value(&self, timeout: Duration) -> Result<(Value, Vec<Message>)> {
        self.take(timeout, |_| Ok(()))
    }

    /// The descriptor that goes with [`is_ready`](Self::is_ready). It is not the one that opens the queue.
    pub fn readiness(&self) -> Result<Readiness> {
        self.0.readiness()
    }

    /// Whether an item waits. Another getter may still take it first, and then `get` times out.
    pub fn is_ready(&self) -> Result<bool> {
        self.0.is_ready()
    }

    fn take(&self, timeout: Duration, check: impl Fn(&Item) -> Result<()>) -> Result<(Value, Vec<Message>)> {
        let started = Instant::now();
        while let Some(item) = self.0.look(timeout.saturating_sub(started.elapsed()))? {
            check(&item)?;
            let (value, headers) = Value::unpack(&item.message)?;
            let mut arrays = headers.into_iter().map(Message::blank).collect::<Result<Vec<_>>>()?;
            let parts = Vec::from_iter(arrays.iter_mut().map(|array| Part::of_mut(array)));
            // SAFETY: the parts are the new arrays.
            if unsafe { self.0.copy(&item, &parts) }? && self.0.take(&item) {
                return Ok((value, arrays));
            }
        }
        Err(timed_out(timeout, "waiting for an item"))
    }
}

fn timed_out(timeout: Duration, detail: &str) -> Error {
    Error::timed_out(NAME, timeout, detail)
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.file.as_fd()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("len", &self.len().ok()).field("most", &self.0.file.most_items()).finish()
    }
}
