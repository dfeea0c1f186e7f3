//! The monitor's part of a listener. It only queues clients: making their rings may need CUDA.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use crate::memory::Offer;
use crate::os::Fd;
use crate::readiness::{Obstacle, Waking};
use crate::rendezvous::{Acceptor, HandshakeMessage, Refusal, Request, Watched, Watcher};
use crate::{Readiness, limits};

/// How the monitor and the clients' producers reach a waiting listener.
pub(super) struct WakeFd {
    pub event: Fd,
    /// A client is queued. A busy listener never sleeps, so it would not see the event.
    pub has_callers: AtomicBool,
    pub readiness: OnceLock<Readiness>,
}

/// No client is queued.
pub(super) struct NoCallers(pub Arc<WakeFd>);

impl Obstacle for NoCallers {
    fn arm(&self) -> Waking {
        Waking::RaisesEvent
    }

    fn is_gone(&self) -> bool {
        self.0.has_callers.load(SeqCst)
    }
}

pub(super) struct AcceptQueue {
    pub acceptor: Acceptor,
    pub queue: VecDeque<(Watched, Offer)>,
    pub wake_fd: Arc<WakeFd>,
}

impl Watcher for AcceptQueue {
    fn on_event(&mut self, fd: RawFd) {
        // A queued client has nothing more to say, so this is its hang-up.
        self.queue.retain(|(caller, _)| caller.raw() != fd || !caller.wait_readable(Default::default()));
        let Some(Request { caller, message }) = self.acceptor.on_event(fd) else { return };
        let refusal = match message {
            HandshakeMessage::Connect(_) if self.queue.len() as u64 >= limits::CLIENTS.most => Refusal::ClientsFull,
            HandshakeMessage::Connect(offer) => {
                self.queue.push_back((caller, offer));
                self.wake_fd.has_callers.store(true, SeqCst);
                self.wake_fd.event.raise_event();
                self.wake_fd.readiness.get().inspect(|readiness| readiness.raise());
                return;
            }
            HandshakeMessage::Look(_) => Refusal::IsListener,
            _ => Refusal::Garbled,
        };
        _ = HandshakeMessage::Refused(refusal).send(&caller);
    }
}
