//! The descriptors of the ends that event loops wait for: this process's own, and those that its peers have sent.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::RingMemory;
use crate::layout::End;
use crate::os::{Fd, lock};
use crate::protocol::peers;

impl RingMemory {
    /// From now on, waking `end` raises `event`. With `None`, it raises nothing.
    pub fn set_event(&self, end: End, event: Option<Arc<Fd>>) {
        let mut events = lock(&self.events);
        events.retain(|(known, _)| *known != end);
        events.extend(event.map(|event| (end, event)));
    }

    /// The step of `own`'s monitor when `peer` has sent its event.
    pub fn adopt_event(&self, own: End, peer: End, event: Fd) {
        self.set_event(peer, Some(event.into()));
        self.holds_event(own, peer).store(1, Release);
    }

    /// Whether every peer of `end` raises its event when it has news. Ask before arming, since a peer that has
    /// not got the event yet disarms the end all the same.
    pub fn will_raise(&self, end: End) -> bool {
        self.will_wake(end) && peers(self, end).all(|peer| self.holds_event(peer, end).load(Acquire) != 0)
    }

    pub(super) fn raise_event(&self, end: End) {
        lock(&self.events).iter().filter(|(known, _)| *known == end).for_each(|(_, event)| event.raise_event());
    }

    fn holds_event(&self, holder: End, of: End) -> &AtomicU64 {
        if holder.is_producer() { &self.page(of).producer_has_event } else { &self.page(holder).consumer_has_event }
    }
}
