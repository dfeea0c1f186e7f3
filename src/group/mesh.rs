//! Who is in a group, and a channel between every two of them.

use std::time::{Duration, Instant};

use crate::{Channel, Error, Listener, Result, RingSpec, limits};

/// One for each rank but this one.
pub(super) struct ByPeer<T>(pub Vec<Option<T>>);

impl<T> ByPeer<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten()
    }

    pub fn of(&mut self, peer: usize) -> Result<&mut T> {
        let size = self.0.len();
        let found = self.0.get_mut(peer).and_then(Option::as_mut);
        found.ok_or_else(|| Error::invalid(format!("{peer} is not another rank of this group of {size}")))
    }

    pub fn try_map<U>(self, mut change: impl FnMut(T) -> Result<U>) -> Result<ByPeer<U>> {
        self.0.into_iter().map(|entry| entry.map(&mut change).transpose()).collect::<Result<_>>().map(ByPeer)
    }
}

#[derive(Clone)]
pub(super) struct Member {
    pub name: String,
    pub rank: usize,
    pub size: usize,
}

impl Member {
    pub fn new(name: &str, rank: usize, size: usize) -> Result<Self> {
        limits::RANKS.check(size as u64)?;
        crate::rendezvous::Name::resolve(name)?;
        if rank >= size {
            return Err(Error::invalid(format!("a group of {size} has no rank {rank}")));
        }
        Ok(Self { name: name.into(), rank, size })
    }

    /// A rank calls those below it and then answers those above, so no two wait for each other.
    pub fn connect(&self, purpose: &str, spec: RingSpec, timeout: Duration) -> Result<ByPeer<Channel>> {
        let Self { name, rank, size } = self;
        let started = Instant::now();
        let left = || timeout.saturating_sub(started.elapsed());
        let door = |low: usize, high: usize| format!("{name}.{low}-{high}.{purpose}");
        let listeners: Vec<_> =
            (rank + 1..*size).map(|peer| Listener::bind(&door(*rank, peer), spec)).collect::<Result<_>>()?;
        let below = (0..*rank).map(|peer| Channel::open(&door(peer, *rank), spec, left()).map(Some));
        let above = listeners.into_iter().map(|mut listener| listener.accept(left()).map(Some));
        let name_the_late = |(peer, channel): (usize, Result<_>)| match channel {
            Err(Error::TimedOut { .. }) => {
                let detail = format!("waiting for rank {peer} of {size} to join");
                Err(Error::TimedOut { ring: name.clone(), timeout, detail })
            }
            channel => channel,
        };
        below.chain([Ok(None)]).chain(above).enumerate().map(name_the_late).collect::<Result<_>>().map(ByPeer)
    }

    /// Puts the peer's rank into an error from a ring between the two.
    pub fn naming(&self, peer: usize) -> impl Fn(Error) -> Error {
        move |mut error| {
            match &mut error {
                Error::Closed { peer: who, .. } | Error::PeerDied { peer: who, .. } => *who = format!("rank {peer}"),
                Error::TimedOut { detail, .. } => *detail = format!("on rank {peer}, {detail}"),
                _ => {}
            }
            error
        }
    }
}
