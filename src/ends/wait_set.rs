//! Many consumers that one thread waits on. It holds them weakly: dropping one takes it off the list.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::Result;
use crate::layout::{ASLEEP, Driver, End};
use crate::os::Fd;
use crate::os::fork::ParentOnly;
use crate::protocol::peer_status;
use crate::rendezvous::{Attachment, Shared};
use crate::wait::{self, Sleeper, back_off, thrifty};

struct Member {
    id: u64,
    inbound: Weak<ParentOnly<Attachment>>,
}

#[derive(Default)]
pub(crate) struct WaitSet {
    list: Vec<Member>,
    next_id: u64,
    /// Served last, so the likeliest to speak next.
    hot: usize,
    /// Goes round the whole list, so that no member starves.
    sweep: usize,
}

impl WaitSet {
    pub fn add(&mut self, inbound: &Shared) -> u64 {
        self.list.push(Member { id: self.next_id, inbound: Arc::downgrade(inbound) });
        self.next_id += 1;
        self.next_id - 1
    }

    pub fn len(&self) -> usize {
        self.list.len()
    }

    pub fn forget_dropped(&mut self) {
        self.list.retain(|member| member.open().is_some());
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
        let member = self.list.get(index)?;
        let inbound = member.open()?;
        let memory = &*inbound.memory;
        // An error counts too: the receive that follows reports it.
        let has_news = peer_status(memory, End::CONSUMER).is_err()
            || memory.page(End::CONSUMER).is_gathering.load(Relaxed) != 0
            || (memory.has_begun(End::CONSUMER, inbound.cursor.load(Relaxed))
                // Kernels keep their cursor to themselves.
                && memory.page(End::CONSUMER).driver() != Some(Driver::Kernel));
        has_news.then(|| {
            self.hot = index;
            member.id
        })
    }

    /// Waits until `poll` finds something. The members' producers raise `wake_fd`, and so must whoever else
    /// has news for `poll`, which may change the set.
    pub fn wait<T>(
        &mut self,
        wake_fd: &Fd,
        timeout: Duration,
        mut poll: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut sleeper = SetSleeper { set: self, wake_fd, will_wake: true, armed_below: 0, poll_time: Duration::ZERO };
        wait::until(&mut sleeper, timeout, |sleeper| {
            let started = Instant::now();
            poll(sleeper.set).inspect(|_| sleeper.poll_time = started.elapsed())
        })
    }
}

struct SetSleeper<'a> {
    set: &'a mut WaitSet,
    wake_fd: &'a Fd,
    will_wake: bool,
    /// A member with this id or a later one has not been asked to wake us.
    armed_below: u64,
    poll_time: Duration,
}

impl Sleeper for SetSleeper<'_> {
    fn pace(&mut self, waited: Duration) -> Option<Duration> {
        back_off(waited, self.will_wake).map(|nap| thrifty(nap, self.poll_time, waited))
    }

    fn arm(&mut self) {
        let open = || self.set.list.iter().filter_map(Member::open);
        open().for_each(|inbound| inbound.memory.page(End::CONSUMER).asleep.store(ASLEEP as u32, Relaxed));
        // WAKE: either the loads that follow see a producer's news, or it sees that we sleep.
        std::sync::atomic::fence(SeqCst);
        self.will_wake = open().all(|inbound| inbound.memory.will_wake(End::CONSUMER));
        self.armed_below = self.set.next_id;
    }

    fn sleep(&mut self, limit: Duration) {
        if self.armed_below == self.set.next_id {
            self.wake_fd.take_event(limit);
        }
    }
}

impl Member {
    #[inline]
    fn open(&self) -> Option<Shared> {
        self.inbound.upgrade().filter(|inbound| !inbound.is_left.load(Relaxed))
    }
}
