use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use super::creator::Creator;
use super::lending::{Lender, Lent};
use super::{HandshakeMessage, HangUp, Subscription, Watch, Watcher};
use crate::Result;
use crate::layout::End;
use crate::memory::RingMemory;
use crate::os::fork::ParentOnly;
use crate::os::{Fd, lock};

/// Held by an end and by its guards, which so keep the mapping and the seat alive.
pub(crate) type Shared = Arc<ParentOnly<Attachment>>;

pub(super) enum Link {
    Creator(Watch<Creator>),
    Connector(Watch<HangUp>),
    /// The ring shares its socket, so the peer learns that this end has left from its state alone.
    Connection(Mutex<Option<Subscription>>),
}

/// This process's hold on one end of a ring.
pub(crate) struct Attachment {
    link: Link,
    pub memory: Arc<RingMemory>,
    pub end: End,
    /// Where a consumer's next message starts, for a listener that waits on it.
    pub cursor: AtomicU64,
    /// The end has been dropped, and only its guards remain.
    pub is_left: AtomicBool,
    pub lender: Lender,
    pub has_warned_of_copies: AtomicBool,
}

impl Attachment {
    pub(super) fn new(memory: Arc<RingMemory>, end: End, link: Link) -> Shared {
        memory.page(end).pid.store(std::process::id().into(), Relaxed);
        tracing::debug!(producer = end.is_producer(), "attached to {}", memory.info);
        let (is_left, lender, has_warned_of_copies) = Default::default();
        let cursor = memory.start.into();
        Arc::new(ParentOnly::new(Self { link, cursor, is_left, lender, has_warned_of_copies, memory, end }))
    }

    pub fn free_name(&self) {
        if let Link::Creator(watch) = &self.link {
            watch.with(|creator| creator.acceptor = None);
        }
    }

    /// Whether a peer has the ring or can still get it.
    pub fn can_be_reached(&self) -> bool {
        !matches!(&self.link, Link::Creator(watch) if watch.with(|creator| creator.can_be_reached()) != Some(true))
    }

    /// A consumer's step that does not lag with the monitor: afterwards all that was lent is in the cache.
    pub fn read_socket(&self) {
        match &self.link {
            Link::Creator(watch) => _ = watch.with(Creator::read_socket),
            Link::Connector(watch) => _ = watch.with(|hang_up| hang_up.on_event(0)),
            Link::Connection(subscription) => _ = lock(subscription).as_ref().map(|it| it.connection.has_hung_up()),
        }
    }

    pub(super) fn lend(&self, lent: &Lent) -> Result<()> {
        let sent = match &self.link {
            Link::Creator(watch) => watch.with(|creator| creator.lend(lent)),
            Link::Connector(watch) => watch.with(|hang_up| hang_up.send(&lent.message())),
            Link::Connection(subscription) => lock(subscription).as_ref().map(|it| it.connection.send(lent.message())),
        };
        sent.unwrap_or(Ok(()))
    }

    /// A peer that cannot be told keeps the region until it leaves.
    pub(super) fn recall(&self, id: u64) {
        let message = HandshakeMessage::Recall(id);
        match &self.link {
            Link::Creator(watch) => _ = watch.with(|creator| creator.recall(id)),
            Link::Connector(watch) => _ = watch.with(|hang_up| hang_up.send(&message)),
            Link::Connection(subscription) => _ = lock(subscription).as_ref().map(|it| it.connection.send(message)),
        }
    }

    /// A peer that does not get it is polled for instead.
    pub fn send_event(&self, event: &Arc<Fd>) {
        match &self.link {
            Link::Creator(watch) => _ = watch.with(|creator| creator.send_event(event)),
            Link::Connector(watch) => _ = watch.with(|hang_up| hang_up.send(&HandshakeMessage::Event(event))),
            Link::Connection(_) => {}
        }
    }

    pub fn hang_up(&self) {
        match &self.link {
            Link::Creator(watch) => watch.stop(),
            Link::Connector(watch) => watch.stop(),
            Link::Connection(subscription) => drop(lock(subscription).take()),
        }
    }
}
