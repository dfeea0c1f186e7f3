//! The rings that a listener waits on. It holds them weakly: dropping a channel takes it off the list.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};

use crate::layout::{ASLEEP, Driver, End};
use crate::meet::{Attachment, Shared};
use crate::os::fork::ParentOnly;
use crate::protocol::{peer_status, poll_slot};

struct Client {
    id: u64,
    inbound: Weak<ParentOnly<Attachment>>,
}

#[derive(Default)]
pub(crate) struct Clients {
    list: Vec<Client>,
    next_id: u64,
    /// Served last, so the likeliest to speak next.
    hot: usize,
    /// Goes round the whole list, so that no client starves.
    sweep: usize,
}

impl Clients {
    pub fn add(&mut self, inbound: &Shared) -> u64 {
        self.list.push(Client { id: self.next_id, inbound: Arc::downgrade(inbound) });
        self.next_id += 1;
        self.next_id - 1
    }

    pub fn len(&self) -> usize {
        self.list.len()
    }

    pub fn forget_dropped(&mut self) {
        self.list.retain(|client| client.open().is_some());
    }

    #[inline]
    pub fn poll_hot(&mut self) -> Option<u64> {
        self.poll(self.hot)
    }

    #[inline]
    pub fn poll_next(&mut self) -> Option<u64> {
        self.sweep = if self.sweep + 1 < self.list.len() { self.sweep + 1 } else { 0 };
        self.poll(self.sweep)
    }

    pub fn poll_all(&mut self) -> Option<u64> {
        (0..self.list.len()).find_map(|_| self.poll_next())
    }

    #[inline]
    fn poll(&mut self, index: usize) -> Option<u64> {
        let client = self.list.get(index)?;
        let inbound = client.open()?;
        let memory = &*inbound.memory;
        // An error counts too: the receive that follows reports it.
        let has_news = peer_status(memory, End::CONSUMER).is_err()
            || (!matches!(poll_slot(memory, inbound.cursor.load(Relaxed)), Ok(None))
                // Kernels keep their cursor to themselves.
                && memory.page(End::CONSUMER).driver() != Some(Driver::Kernel));
        has_news.then(|| {
            self.hot = index;
            client.id
        })
    }

    /// Asks every producer to summon the listener. Says whether all of them can.
    pub fn arm(&self) -> bool {
        let open = || self.list.iter().filter_map(Client::open);
        open().for_each(|inbound| inbound.memory.page(End::CONSUMER).asleep.store(ASLEEP as u32, Relaxed));
        // WAKE: either the loads that follow see a producer's news, or it sees that we sleep.
        std::sync::atomic::fence(SeqCst);
        open().all(|inbound| inbound.memory.will_wake(End::CONSUMER))
    }
}

impl Client {
    #[inline]
    fn open(&self) -> Option<Shared> {
        self.inbound.upgrade().filter(|inbound| !inbound.is_left.load(Relaxed))
    }
}
