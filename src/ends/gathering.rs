//! A message larger than the ring cannot wait in it. For a consumer that must not wait, it is *gathered* into a buffer
//! of the end's own, and is then received from there as a share would be.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::end_core::EndCore;
use super::message::Buffer;
use super::share::Share;
use crate::layout::End;
use crate::memory::RingMemory;
use crate::protocol::{Reader, Stop, peers, wake_sleepers};
use crate::{Error, Header, Result};

impl EndCore {
    /// It is set before the message's first slot is released, so a producer that sees the release sees this too.
    pub fn set_gathering(&self, is_gathering: bool) {
        if self.page().is_gathering.load(Relaxed) != u64::from(is_gathering) {
            self.page().is_gathering.store(is_gathering.into(), SeqCst);
            wake_sleepers(self.memory(), self.end());
        }
    }

    /// Another driver would not find the message.
    pub fn refuse_gathering(&self) -> Result<()> {
        match self.page().is_gathering.load(Relaxed) != 0 {
            true => Err(Error::invalid(
                "this end has begun to take a message that is larger than the ring; receive it first",
            )),
            false => Ok(()),
        }
    }
}

/// For a producer whose slots have all been released: whether its last message is still short of being received.
pub(super) fn is_any_gathering(memory: &RingMemory) -> bool {
    peers(memory, End::PRODUCER).any(|peer| memory.page(peer).is_gathering.load(Relaxed) != 0)
}

/// On the CPU.
pub(super) struct Gathering {
    header: Header,
    first: u64,
    payload: Buffer,
}

impl Gathering {
    pub fn new(header: Header, first: u64) -> Result<Self> {
        Ok(Self { header, first, payload: Buffer::try_zeroed(header.len())? })
    }

    /// Takes up to `most` slots, and gives the message if that was its last. It can go on after a timeout.
    pub fn advance(
        &mut self,
        (core, reader): (&EndCore, &mut Reader),
        most: usize,
        timeout: Duration,
    ) -> Result<Option<Arc<Share>>, Stop> {
        let (memory, geometry) = (core.memory(), &core.memory().info.geometry);
        for to in self.payload.chunks_mut(geometry.slot_bytes).skip((reader.cursor - self.first) as usize).take(most) {
            reader.recv_slot_of(memory, self.first, to, timeout)?;
        }
        let is_whole = reader.cursor - self.first == geometry.slots_for(self.header.len());
        let take = || std::mem::replace(&mut self.payload, Buffer::zeroed(0));
        Ok(is_whole.then(take).map(|payload| Share::gathered_on_host(reader.cursor, self.header, payload)))
    }
}
