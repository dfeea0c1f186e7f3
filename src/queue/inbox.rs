//! The getter's side of a mailbox: every putter's rings, read in the order of their tickets.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::Mailbox;
use super::mailbox::{NAME, Posted};
use super::outbox::{device_message, never_waiting};
use crate::ends::WaitSet;
use crate::memory::{Part, gpu_of};
use crate::message::Incoming;
use crate::{Consumer, Error, Gpu, Header, RawStream, Result, StreamConsumer};

/// Polls before the first look at the clock: some 50 µs, in which a Python peer can answer.
const SPINS: u32 = 1024;

pub struct Inbox {
    rings: Rings,
    sleepers: WaitSet,
    devices: HashMap<u64, (Gpu, StreamConsumer)>,
}

struct Rings {
    mailbox: Arc<Mailbox>,
    seen_posts: u64,
    /// A GPU ring stays here until an item needs it, so a getter of plain items never starts CUDA.
    posted: Vec<Posted>,
    open: Vec<Consumer>,
    chosen: usize,
}

impl Inbox {
    pub fn new(mailbox: Arc<Mailbox>) -> Result<Self> {
        mailbox.become_getter()?;
        let (posted, open, sleepers, devices) = Default::default();
        Ok(Self { rings: Rings { mailbox, seen_posts: 0, posted, open, chosen: 0 }, sleepers, devices })
    }

    /// Waits for a whole item and describes it. It stays in the queue until `take`.
    pub fn look(&mut self, timeout: Duration) -> Result<Option<Incoming>> {
        let Some(header) = self.choose(timeout)? else { return Ok(None) };
        let ring = self.chosen()?;
        Incoming::read(header, NAME, usize::MAX, |to| ring.peek_payload(to, Duration::ZERO)).map(Some)
    }

    /// # Safety
    /// The targets of the item's leaves must be writable host memory.
    pub unsafe fn take(&mut self, item: &Incoming, targets: Vec<Part>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.chosen()?.recv_parts(&item.header, &item.parts(targets), Duration::ZERO) }?;
        self.rings.mailbox.free_place();
        Ok(())
    }

    /// The GPU that holds the ring with this number.
    pub fn gpu_of(&mut self, number: u64) -> Result<Gpu> {
        Ok(self.device(number)?.0)
    }

    /// Receives the GPU parts of an item that has been taken.
    ///
    /// # Safety
    /// The parts must be writable on that ring's GPU until the work on `stream` is done.
    pub unsafe fn take_device(&mut self, number: u64, stream: &RawStream, tag: u64, parts: &[Part]) -> Result<()> {
        let (ring, (expected, parts)) = (&mut self.device(number)?.1, device_message(tag, parts));
        // A `get` that was interrupted has left its parts behind.
        while let Some(stale) = Some(ring.peek(stream, Duration::ZERO)?).filter(|next| next.tag() < expected.tag()) {
            // SAFETY: a gap is no memory.
            unsafe { ring.recv_parts(stream, &stale, &[Part::Gap(stale.len())], Duration::ZERO) }?;
        }
        // SAFETY: the caller's promise.
        unsafe { ring.recv_parts(stream, &expected, &parts, Duration::ZERO) }
    }

    /// The item is then the next message of `chosen`.
    fn choose(&mut self, timeout: Duration) -> Result<Option<Header>> {
        for _ in 0..if timeout.is_zero() { 0 } else { SPINS / self.rings.open.len().max(1) as u32 } {
            if let Some(header) = self.rings.poll(&mut self.sleepers)? {
                return Ok(Some(header));
            }
            std::hint::spin_loop();
        }
        let mailbox = self.rings.mailbox.clone();
        self.sleepers.wait(&mailbox.wake_fd, timeout, |sleepers| self.rings.poll(sleepers))
    }

    fn chosen(&mut self) -> Result<&mut Consumer> {
        self.rings.open.get_mut(self.rings.chosen).ok_or(Error::Empty)
    }

    /// The GPU ring with this number, and its GPU.
    fn device(&mut self, number: u64) -> Result<&mut (Gpu, StreamConsumer)> {
        if let Some(index) = self.rings.posted.iter().position(|posted| posted.number == number) {
            let end = self.rings.posted[index].attach()?;
            self.rings.posted.swap_remove(index);
            let gpu = gpu_of(end.info())?.ok_or(Error::Empty)?;
            let ring = end.for_streams_with(&gpu, never_waiting())?;
            self.devices.retain(|_, (_, ring)| !is_spent(ring));
            self.devices.insert(number, (gpu, ring));
        }
        self.devices.get_mut(&number).ok_or_else(|| Error::invalid("the GPU ring that holds this item was lost"))
    }
}

impl Rings {
    /// An earlier item can turn up in a ring that was already passed, so it looks until two passes agree.
    fn poll(&mut self, sleepers: &mut WaitSet) -> Result<Option<Header>> {
        let mut best = self.earliest(sleepers)?;
        while best.is_some() && (self.open.len() > 1 || self.seen_posts != self.mailbox.posts()) {
            if std::mem::replace(&mut best, self.earliest(sleepers)?) == best {
                break;
            }
        }
        Ok(best)
    }

    fn earliest(&mut self, sleepers: &mut WaitSet) -> Result<Option<Header>> {
        self.take_in(sleepers)?;
        let (mut best, mut index) = (None::<Header>, 0);
        while let Some(ring) = self.open.get_mut(index) {
            match ring.require_message().and_then(|()| ring.peek(Duration::ZERO)) {
                Ok(header) if best.is_none_or(|best| header.tag() < best.tag()) => {
                    (best, self.chosen) = (Some(header), index)
                }
                Ok(_) | Err(Error::Empty) => {}
                Err(error) => {
                    self.open.swap_remove(index);
                    sleepers.forget_dropped();
                    match error {
                        Error::Closed { .. } | Error::PeerDied { .. } => continue,
                        error => return Err(error),
                    }
                }
            }
            index += 1;
        }
        Ok(best)
    }

    fn take_in(&mut self, sleepers: &mut WaitSet) -> Result<()> {
        let posts = self.mailbox.posts();
        while posts != self.seen_posts {
            if let Some(index) = self.posted.iter().position(|posted| !posted.is_on_gpu()) {
                let ring = self.posted[index].attach()?;
                self.posted.swap_remove(index);
                sleepers.add(&ring.core().attachment);
                self.open.push(ring);
            } else if let Some(posted) = self.mailbox.collect()? {
                self.posted.push(posted);
            } else {
                self.seen_posts = posts;
            }
        }
        Ok(())
    }
}

fn is_spent(ring: &mut StreamConsumer) -> bool {
    // SAFETY: the default stream always exists.
    let stream = unsafe { RawStream::new(std::ptr::null_mut()) };
    matches!(ring.peek(&stream, Duration::ZERO), Err(Error::Closed { .. } | Error::PeerDied { .. }))
}
