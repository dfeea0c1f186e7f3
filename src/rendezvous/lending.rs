//! Passing a pool's regions to a ring's consumers.
//!
//! A region goes over the ring's socket before the first share that needs it. A descriptor that is on its way keeps its
//! memory, so a share that was published can be received even if its sender has died.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use nix::errno::Errno;

use super::attachment::Attachment;
use super::{HandshakeMessage, Shared};
use crate::layout::End;
use crate::memory::{ImportCache, Offer, RegionOffer, RingMemory};
use crate::os::fork::ParentOnly;
use crate::os::{Fd, lock, socket};
use crate::pool::{Borrower, Slab};
use crate::{Error, MemoryPool, Result, limits};

/// A producer's side.
#[derive(Default)]
pub(crate) struct Lender {
    /// The slabs that its consumers have.
    lent: Mutex<HashSet<u64>>,
    /// For the parts of a share that are in no pool: on the host, and on the end's GPU.
    pub spill_pools: [OnceLock<MemoryPool>; 2],
}

/// A slab as a consumer gets it.
#[derive(Clone)]
pub(super) struct Lent {
    pub id: u64,
    offer: Arc<RegionOffer>,
    bytes: usize,
}

impl Lent {
    pub fn message(&self) -> HandshakeMessage<&Offer, &Fd> {
        HandshakeMessage::Lend {
            id: self.id,
            origin: self.offer.origin,
            bytes: self.bytes as u64,
            file: &self.offer.file,
        }
    }
}

/// Gives the slab to every consumer that the ring has or gets, until the slab goes.
pub(crate) fn lend(attachment: &Shared, slab: &Slab) -> Result<()> {
    let id = slab.id;
    if lock(&attachment.lender.lent).contains(&id) {
        return Ok(());
    }
    slab.lend_to(Arc::<ParentOnly<Attachment>>::downgrade(attachment));
    attachment.lend(&Lent { id, offer: slab.offer.clone(), bytes: slab.bytes })?;
    lock(&attachment.lender.lent).insert(id);
    Ok(())
}

impl Borrower for ParentOnly<Attachment> {
    fn recall(&self, slab: u64) {
        lock(&self.lender.lent).remove(&slab);
        Attachment::recall(self, slab);
    }
}

/// A peer that has hung up is no error.
pub(super) fn send(name: &str, socket: &Fd, message: &HandshakeMessage<&Offer, &Fd>) -> Result<()> {
    let failed = |cause: std::io::Error| Err(Error::os(format_args!("offer memory over `{name}`"), cause));
    match message.send(socket) {
        Ok(()) | Err(Errno::EPIPE | Errno::ECONNRESET) => Ok(()),
        Err(Errno::EAGAIN) => failed(std::io::Error::other("the peer has stopped reading offers")),
        // Descriptors on their way count against the same limit as open ones.
        Err(Errno::ETOOMANYREFS) => failed(Errno::EMFILE.into()),
        Err(errno) => failed(errno.into()),
    }
}

/// Gives back a message that is about no pool.
pub(super) fn cache(imports: &ImportCache, message: HandshakeMessage) -> Option<HandshakeMessage> {
    match message {
        HandshakeMessage::Lend { id, origin, bytes, file }
            if (1..=2 * limits::POOL_BUFFER_BYTES.most).contains(&bytes) =>
        {
            imports.put(id, RegionOffer { origin, file }, bytes as usize);
        }
        HandshakeMessage::Recall(id) => imports.remove(id),
        other => return Some(other),
    }
    None
}

/// Takes what is waiting in a ring's socket, and says whether it has come to the hang-up. Only that counts: a peer that
/// babbles may still be using the ring.
pub(super) fn read_to_hang_up(socket: &Fd, memory: &RingMemory, [own, peer]: [End; 2]) -> bool {
    /// More than a socket holds, and few enough that no peer can keep the monitor.
    const MOST_MESSAGES: usize = 4096;
    let (mut bytes, mut seems_over) = ([0; limits::HANDSHAKE_BYTES.most as usize], false);
    for _ in 0..MOST_MESSAGES {
        match socket::recv(socket, &mut bytes) {
            Ok((length @ 1.., files)) => {
                let message = HandshakeMessage::decode(&bytes[..length.min(bytes.len())], files, &memory.info.name);
                // An end that has failed has lost its loans, and a copy that it has queued may still read the region.
                if matches!(message, Ok(HandshakeMessage::Recall(_))) && memory.page(own).state.load(Relaxed) != 0 {
                    continue;
                }
                if let Ok(Some(HandshakeMessage::Event(event))) = message.map(|message| cache(&memory.imports, message))
                {
                    memory.adopt_event(own, peer, event);
                }
            }
            Err(errno @ Errno::EMFILE) => memory.imports.note_loss(Error::os("receive a region of a pool", errno)),
            Err(Errno::EAGAIN | Errno::EINTR) => return false,
            _ if seems_over => return true,
            // Linux can report a hang-up or a reset ahead of a message that was sent before it.
            _ => seems_over = true,
        }
    }
    false
}
