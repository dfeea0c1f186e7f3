//! The getter's side of a mailbox: every putter's rings, read in the order of their tickets.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::mailbox::Posted;
use super::outbox::never_waiting;
use super::{Mailbox, Mixed, gpu_of};
use crate::listener::Clients;
use crate::memory::back_off;
use crate::{Consumer, Error, Gpu, Header, RawStream, Result, StreamConsumer};

/// Polls before the first look at the clock: some 50 µs, in which a Python peer can answer.
const SPINS: u32 = 1024;

pub struct Inbox {
    mailbox: Arc<Mailbox>,
    seen_posts: u64,
    /// A GPU ring stays here until an item needs it, so a getter of plain items never starts CUDA.
    posted: Vec<Posted>,
    rings: Vec<Consumer>,
    sleepers: Clients,
    chosen: usize,
    devices: HashMap<u64, (Gpu, Mixed<StreamConsumer>)>,
}

impl Inbox {
    pub fn new(mailbox: Arc<Mailbox>) -> Result<Self> {
        mailbox.become_getter()?;
        let (posted, rings, sleepers, devices) = Default::default();
        Ok(Self { mailbox, seen_posts: 0, posted, rings, sleepers, chosen: 0, devices })
    }

    /// Waits for a whole item and describes it. It is then the next message of `chosen`.
    pub fn choose(&mut self, timeout: Duration) -> Result<Option<Header>> {
        for _ in 0..if timeout.is_zero() { 0 } else { SPINS / self.rings.len().max(1) as u32 } {
            if let Some(header) = self.poll()? {
                return Ok(Some(header));
            }
            std::hint::spin_loop();
        }
        let started = Instant::now();
        loop {
            let (waited, posts) = (started.elapsed(), self.seen_posts);
            let nap = back_off(waited, true).inspect(|_| _ = self.sleepers.arm());
            match (self.poll()?, timeout.checked_sub(waited), nap) {
                (Some(header), ..) => return Ok(Some(header)),
                (None, None, _) => return Ok(None),
                // A ring that this poll took in has not been asked to summon us yet.
                (None, Some(left), Some(nap)) if posts == self.seen_posts => {
                    self.mailbox.summons.take_event(nap.min(left))?
                }
                _ => {}
            }
        }
    }

    pub fn chosen(&mut self) -> Result<&mut Consumer> {
        self.rings.get_mut(self.chosen).ok_or(Error::Empty)
    }

    /// An earlier item can turn up in a ring that was already passed, so it looks until two passes agree.
    fn poll(&mut self) -> Result<Option<Header>> {
        let mut best = self.earliest()?;
        while best.is_some() && (self.rings.len() > 1 || self.seen_posts != self.mailbox.posts()) {
            if std::mem::replace(&mut best, self.earliest()?) == best {
                break;
            }
        }
        Ok(best)
    }

    fn earliest(&mut self) -> Result<Option<Header>> {
        self.take_in()?;
        let (mut best, mut index) = (None::<Header>, 0);
        while let Some(ring) = self.rings.get_mut(index) {
            match ring.require_message().and_then(|()| ring.peek(Duration::ZERO)) {
                Ok(header) if best.is_none_or(|best| header.tag() < best.tag()) => {
                    (best, self.chosen) = (Some(header), index)
                }
                Ok(_) | Err(Error::Empty) => {}
                Err(error) => {
                    self.rings.swap_remove(index);
                    self.sleepers.forget_dropped();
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

    fn take_in(&mut self) -> Result<()> {
        let posts = self.mailbox.posts();
        while posts != self.seen_posts {
            if let Some(index) = self.posted.iter().position(|posted| !posted.is_on_gpu()) {
                let ring = self.posted[index].attach()?;
                self.posted.swap_remove(index);
                self.sleepers.add(&ring.owner().attachment);
                self.rings.push(ring);
            } else if let Some(posted) = self.mailbox.collect()? {
                self.posted.push(posted);
            } else {
                self.seen_posts = posts;
            }
        }
        Ok(())
    }

    /// The GPU ring with this number, and its GPU.
    pub fn device(&mut self, number: u64) -> Result<&mut (Gpu, Mixed<StreamConsumer>)> {
        if let Some(index) = self.posted.iter().position(|posted| posted.number == number) {
            let end = self.posted[index].attach()?;
            self.posted.swap_remove(index);
            let gpu = gpu_of(end.info())?.ok_or(Error::Empty)?;
            let ring = Mixed::consumer(end.for_streams_with(&gpu, never_waiting())?)?;
            self.devices.retain(|_, (_, ring)| !is_spent(ring));
            self.devices.insert(number, (gpu, ring));
        }
        self.devices.get_mut(&number).ok_or_else(|| Error::invalid("the GPU ring that holds this item was lost"))
    }
}

fn is_spent(ring: &mut Mixed<StreamConsumer>) -> bool {
    // SAFETY: the default stream always exists.
    let stream = unsafe { RawStream::new(std::ptr::null_mut()) };
    matches!(ring.end.peek(&stream, Duration::ZERO), Err(Error::Closed { .. } | Error::PeerDied { .. }))
}
