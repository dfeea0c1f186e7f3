//! Why a group ended. A rank that fails leaves this record on each of its outbound rings before it gives
//! up, so the others can follow the records back to the first cause.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use bytemuck::Zeroable;

use super::call::Call;
use super::mesh::Member;
use crate::Error;
use crate::layout::{End, EndPage, Failure, STATE_GAVE_UP, Status, write_words};
use crate::memory::RingMemory;

/// `fail_group` in cuda/kernels/collective/rounds.cuh stores the same fields.
#[derive(Clone, Copy)]
pub(super) struct Fault {
    pub status: Status,
    /// The rank that was waited for.
    pub culprit: usize,
    pub expected: Call,
    pub found: Call,
    pub timeout: Duration,
}

impl Fault {
    pub fn read(page: &EndPage) -> Option<Self> {
        page.failure().map(|failure| Self {
            status: Status::from_code(failure.status),
            culprit: failure.position as usize,
            expected: Call(failure.expected.tag),
            found: Call(failure.found.tag),
            timeout: Duration::from_nanos(failure.timeout_ns),
        })
    }

    pub fn write(&self, page: &EndPage) {
        let timeout_ns = self.timeout.as_nanos().try_into().unwrap_or(u64::MAX);
        let mut failure = Failure { position: self.culprit as u64, timeout_ns, ..Failure::zeroed() };
        (failure.expected.tag, failure.found.tag) = (self.expected.0, self.found.0);
        write_words(&page.failure, &failure);
        page.failure[0].store(self.status as u64, Release);
    }

    /// `inbound` gives the ring from a rank to this one.
    #[cold]
    pub fn explain<'a>(mut self, member: &Member, inbound: impl Fn(usize) -> Option<&'a RingMemory>) -> Error {
        let (page_of, mut witness) = (|rank| inbound(rank).map(|ring| ring.page(End::PRODUCER)), member.rank);
        for _ in 0..member.size {
            let earlier = page_of(self.culprit).and_then(Self::read).filter(|_| self.status == Status::PeerDied);
            let Some(earlier) = earlier else { break };
            (witness, self) = (self.culprit, earlier);
        }
        // A rank that left and gave no reason may have seen a death outside the collectives.
        let has_died = |&rank: &usize| {
            let is_gone = inbound(rank).is_some_and(|ring| ring.page(End::CONSUMER).peer_gone.load(Acquire) != 0);
            is_gone && page_of(rank).is_some_and(|page| page.state.load(Relaxed) == 0)
        };
        let dead = [self.culprit].into_iter().chain(0..member.size).find(has_died);
        if let (Some(dead), Status::Closed | Status::PeerDied | Status::Aborted) = (dead, self.status) {
            (self.status, self.culprit) = (Status::PeerDied, dead);
        }
        let Self { culprit, expected, found, timeout, .. } = self;
        let (ring, peer) = (member.name.clone(), format!("rank {culprit}"));
        match self.status {
            Status::Closed => Error::Closed { ring, peer },
            Status::PeerDied if page_of(culprit).is_some_and(|page| page.state.load(Relaxed) != STATE_GAVE_UP) => {
                Error::PeerDied { ring, peer, how: "died" }
            }
            Status::PeerDied => Error::PeerDied { ring, peer, how: "failed or gave up" },
            Status::Aborted => {
                Error::PeerDied { ring, peer: format!("rank {witness}"), how: "left during a collective" }
            }
            Status::TimedOut => {
                Error::TimedOut { ring, timeout, detail: format!("in rank {witness}'s {expected}, waiting for {peer}") }
            }
            Status::Mismatch => {
                let detail = format!("{peer} called {found}, where rank {witness} called {expected}");
                Error::Disagreement { group: ring, detail }
            }
            Status::Corrupt => Error::corrupt(&ring, format_args!("{peer} sent a piece that fits no collective")),
        }
    }
}
