//! A consumer's side of previews. They cost the producer a store over PCIe, so it writes them only once asked.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::RingMemory;
use crate::layout::{End, Geometry, MOST_PREVIEWS, Preview};
use crate::protocol::{peer_status, poll_slot};

pub(super) fn preview_count(geometry: &Geometry) -> usize {
    if geometry.capacity <= MOST_PREVIEWS { geometry.capacity as usize } else { 0 }
}

/// What host memory says of a message.
pub(crate) enum Glimpse {
    /// Its first slot is there. The preview stays until that slot is released.
    Arrived(*const Preview),
    NotYet,
    /// Only the slot's own cell can tell.
    Unknown,
}

impl RingMemory {
    #[inline]
    pub fn has_previews(&self) -> bool {
        self.device.is_some() && preview_count(&self.info.geometry) > 0
    }

    /// Whether the message at `position` has a slot to show, or an error.
    #[inline]
    pub fn has_begun(&self, end: End, position: u64) -> bool {
        match self.glimpse(end, position) {
            Glimpse::Arrived(_) => true,
            Glimpse::NotYet => false,
            Glimpse::Unknown => !matches!(poll_slot(self, position), Ok(None)),
        }
    }

    /// Of the message that starts at `position`, which `end` has not released.
    #[inline]
    pub fn glimpse(&self, end: End, position: u64) -> Glimpse {
        if !self.has_previews() {
            return Glimpse::Unknown;
        }
        let preview = self.host_address(self.info.geometry.slot_of(position) * size_of::<Preview>());
        // SAFETY: the mapping holds a preview for each slot, which starts with an aligned word.
        let stamp = unsafe { AtomicU64::from_ptr(preview.cast()) };
        // FILLED: once the stamp is ours, so is the preview.
        if stamp.load(Acquire) == position + 1 {
            return Glimpse::Arrived(preview.cast());
        }
        let producer = self.page(End::PRODUCER);
        if producer.previews_wanted.load(Relaxed) == 0 {
            producer.previews_wanted.store(1, Relaxed);
        }
        // A producer can die between a slot's stamp and its preview.
        let is_promised = (1..=position + 1).contains(&producer.previews_from.load(Relaxed));
        if is_promised && peer_status(self, end).is_ok() { Glimpse::NotYet } else { Glimpse::Unknown }
    }
}
