use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use super::creator::Creator;
use super::{HangUp, Subscription, Watch};
use crate::layout::End;
use crate::memory::RingMemory;
use crate::os::fork::ParentOnly;
use crate::os::lock;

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
}

impl Attachment {
    pub(super) fn new(memory: Arc<RingMemory>, end: End, link: Link) -> Shared {
        memory.page(end).pid.store(std::process::id().into(), Relaxed);
        tracing::debug!(producer = end.is_producer(), "attached to {}", memory.info);
        Arc::new(ParentOnly::new(Self { link, cursor: memory.start.into(), is_left: false.into(), memory, end }))
    }

    pub fn free_name(&self) {
        if let Link::Creator(watch) = &self.link {
            watch.with(|creator| creator.acceptor = None);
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
