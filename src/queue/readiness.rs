//! A getter in an event loop. Putters have none of its descriptors, so the process's poller listens for their bell.

use std::sync::{Arc, Weak};

use super::QueueHandle;
use super::list::List;
use crate::readiness::{Obstacle, Waking};
use crate::{Readiness, Result};

struct NoItem(Weak<QueueHandle>);

impl Obstacle for NoItem {
    fn arm(&self) -> Waking {
        let bell = self.0.upgrade().map(|holder| holder.file.page().item_put.0.arm_among_others());
        bell.map_or(Waking::Nothing, Waking::WakesFutex)
    }

    fn is_gone(&self) -> bool {
        // A getter that waits tidies, so that an idle queue gives its memory back.
        self.0.upgrade().is_none_or(|holder| holder.tidy_if_due().is_err() || !matches!(holder.file.front(), Ok(None)))
    }
}

impl QueueHandle {
    /// As `Queue::readiness`.
    pub fn readiness(&self) -> Result<Readiness> {
        self.file()?;
        Readiness::get_or_new(&self.own.readiness)
    }

    /// As `Queue::is_ready`.
    pub fn is_ready(self: &Arc<Self>) -> Result<bool> {
        let found = self.enlist_as_getter()?.front().map(|front| front.is_none().then(|| NoItem(Arc::downgrade(self))));
        Readiness::show(self.own.readiness.get(), found)
    }
}
