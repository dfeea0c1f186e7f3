//! The monitor's part of a listener. It only queues clients: making their rings may need CUDA.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::limits;
use crate::meet::{Door, Note, Refusal, Request, Watched, Watcher};
use crate::memory::Offer;
use crate::os::Fd;

/// How the monitor and the clients' producers reach a waiting listener.
pub(super) struct Summons {
    pub event: Fd,
    /// A client is queued. A busy listener never sleeps, so it would not see the event.
    pub has_callers: AtomicBool,
}

pub(super) struct Desk {
    pub door: Door,
    pub queue: VecDeque<(Watched, Offer)>,
    pub summons: Arc<Summons>,
}

impl Watcher for Desk {
    fn on_event(&mut self, fd: RawFd) {
        // A queued client has nothing more to say, so this is its hang-up.
        self.queue.retain(|(caller, _)| caller.raw() != fd || !caller.wait_readable(Default::default()));
        let Some(Request { caller, note }) = self.door.on_event(fd) else { return };
        let refusal = match note {
            Note::Connect(_) if self.queue.len() as u64 >= limits::CLIENTS.most => Refusal::ClientsFull,
            Note::Connect(offer) => {
                self.queue.push_back((caller, offer));
                self.summons.has_callers.store(true, SeqCst);
                self.summons.event.raise_event();
                return;
            }
            Note::Look(_) => Refusal::IsListener,
            _ => Refusal::Garbled,
        };
        _ = Note::Refused(refusal).send(&caller);
    }
}
