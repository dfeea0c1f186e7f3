//! What lies behind Python's `Queue`: many processes put, and one gets.
//!
//! A putter makes a ring and posts its descriptors into a socket that every holder of the queue has.
//! The kernel keeps them until the getter reads them, so items outlive their putter and nobody serves.
//! A putter whose ring is full posts a larger one, so a put never waits for the getter.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};

use crate::error::During;
use crate::layout::End;
use crate::memory::{Offer, RingMemory};
use crate::os::{Fd, Mapping, fork, futex, socket};
use crate::rendezvous::{HandshakeMessage, HangUp, Received};
use crate::wait::interrupt;
use crate::{Consumer, Error, Producer, Result, RingSpec};

pub(super) const NAME: &str = "queue";

/// Only CPUs touch it, so its words may have many writers.
#[repr(C)]
struct Page {
    /// Items that were given a place. It wraps, as does `freed`.
    placed: AtomicU32,
    /// Of those, the ones whose put has ended.
    settled: AtomicU32,
    tickets: AtomicU64,
    putters_line: [u64; 14],
    freed: AtomicU32,
    sleepers: AtomicU32,
    getter_line: [u64; 15],
    posts: AtomicU64,
    numbers: AtomicU64,
    /// The getter's process token, for life.
    getter: AtomicU64,
}

pub struct Mailbox {
    mapping: Mapping,
    page_file: Fd,
    posting: Fd,
    collecting: Fd,
    pub(super) wake_fd: Fd,
}

/// A ring that its consumer has not mapped yet.
pub(super) struct Posted {
    pub number: u64,
    offer: Offer,
    link: Fd,
}

impl Posted {
    pub fn is_on_gpu(&self) -> bool {
        self.offer.gpu_file.is_some()
    }

    /// It can be tried again after a failure.
    pub fn attach(&self) -> Result<Consumer> {
        let memory = Arc::new(RingMemory::import(NAME, &self.offer)?);
        HangUp::attach(memory, End::CONSUMER, self.link.duplicate().during("duplicate a descriptor")?)
            .map(Consumer::new)
    }
}

#[allow(clippy::len_without_is_empty)]
impl Mailbox {
    /// The descriptors of a new mailbox. Unlike the library's others, they pass to children.
    pub fn create_files() -> Result<Vec<OwnedFd>> {
        let (posting, collecting) = socket::pair().during("create a socket pair")?;
        // Room for as many uncollected posts as the system allows.
        _ = setsockopt(&posting, sockopt::SndBuf, &(4 << 20));
        let files = [Mapping::create_file(size_of::<Page>())?, posting, collecting, Fd::new_event()?];
        files.iter().map(|file| file.as_fd().try_clone_to_owned().during("duplicate a descriptor")).collect()
    }

    pub fn attach(files: [BorrowedFd; 4]) -> Result<Self> {
        let own = |index: usize| Fd::open(|| files[index].try_clone_to_owned()).during("duplicate a descriptor");
        let page_file = own(0)?;
        let mapping = Mapping::new(&page_file, size_of::<Page>())?;
        Ok(Self { mapping, page_file, posting: own(1)?, collecting: own(2)?, wake_fd: own(3)? })
    }

    fn page(&self) -> &Page {
        // SAFETY: the mapping is that long, and any bits are a valid page.
        unsafe { &*self.mapping.start().cast() }
    }

    /// Whole items. It is never too high, so the getter can count on that many.
    pub fn len(&self) -> u32 {
        let settled = self.page().settled.load(SeqCst);
        (settled.wrapping_sub(self.page().freed.load(SeqCst)) as i32).max(0) as u32
    }

    /// Ends the put that took a place.
    pub fn settle(&self, was_sent: bool) {
        if !was_sent {
            self.free_place();
        }
        self.page().settled.fetch_add(1, SeqCst);
    }

    /// Counts an item in, once fewer than `most` are. Zero is no limit. False if the time ran out.
    pub fn take_place(&self, most: u32, timeout: Duration) -> Result<bool> {
        let page = self.page();
        if most == 0 {
            page.placed.fetch_add(1, SeqCst);
            return Ok(true);
        }
        let mut started = None;
        loop {
            let freed = page.freed.load(SeqCst);
            let if_room = |placed: u32| (placed.wrapping_sub(freed) < most).then_some(placed.wrapping_add(1));
            if page.placed.fetch_update(SeqCst, SeqCst, if_room).is_ok() {
                return Ok(true);
            }
            if page.freed.load(SeqCst) != freed {
                continue;
            }
            let left = timeout.saturating_sub(started.get_or_insert_with(Instant::now).elapsed());
            if left.is_zero() {
                return Ok(false);
            }
            if self.getter_has_gone() {
                let how = "has gone, and the queue is full";
                return Err(Error::PeerDied { ring: NAME.into(), peer: "the getter".into(), how, rank: None });
            }
            let nap = interrupt::allow(left.min(Duration::from_millis(50)))?;
            page.sleepers.fetch_add(1, SeqCst);
            futex::wait(&page.freed, freed, nap);
            page.sleepers.fetch_sub(1, SeqCst);
        }
    }

    /// Counts an item out: it was got, or its put failed.
    pub(super) fn free_place(&self) {
        self.page().freed.fetch_add(1, SeqCst);
        if self.page().sleepers.load(SeqCst) != 0 {
            futex::wake(&self.page().freed);
        }
    }

    /// The getter takes the lowest first, so a put that began after another ended comes after it.
    pub(super) fn ticket(&self) -> u64 {
        self.page().tickets.fetch_add(1, SeqCst)
    }

    pub(super) fn become_getter(&self) -> Result<()> {
        // The lock ends with this process and tells putters so. The word refuses a later getter too,
        // who would miss the rings that this one has taken.
        let locked = fcntl(&self.page_file, FcntlArg::F_SETLK(&whole_file_lock())).is_ok();
        if locked && self.page().getter.compare_exchange(0, fork::process_token(), SeqCst, SeqCst).is_ok() {
            return Ok(());
        }
        let unlock = libc::flock { l_type: libc::F_UNLCK as _, ..whole_file_lock() };
        _ = fcntl(&self.page_file, FcntlArg::F_SETLK(&unlock));
        Err(Error::Refused { ring: NAME.into(), reason: "another process is its getter, and a queue has one for life" })
    }

    pub(super) fn getter_has_gone(&self) -> bool {
        let (getter, mut lock) = (self.page().getter.load(SeqCst), whole_file_lock());
        ![0, fork::process_token()].contains(&getter)
            && fcntl(&self.page_file, FcntlArg::F_GETLK(&mut lock)).is_ok()
            && lock.l_type == libc::F_UNLCK as libc::c_short
    }

    /// Makes a ring and leaves its other end for the getter. Returns the ring's number too.
    pub(super) fn post(&self, spec: &RingSpec, timeout: Duration) -> Result<(u64, Producer)> {
        let (memory, offer) = RingMemory::create(NAME, spec)?;
        _ = memory.wake_fd.set(self.wake_fd.duplicate().during("duplicate a descriptor")?);
        let (link, their_link) = socket::pair().during("create a socket pair")?;
        let producer = Producer::new(HangUp::attach(Arc::new(memory), End::PRODUCER, link)?);
        let (number, started) = (self.page().numbers.fetch_add(1, Relaxed), Instant::now());
        while let Err(errno) = HandshakeMessage::Post(&offer, &their_link, number).send(&self.posting) {
            if !matches!(errno, Errno::EAGAIN | Errno::ETOOMANYREFS) || self.getter_has_gone() {
                return Err(Error::os("post a ring to the queue's getter", errno));
            }
            if started.elapsed() >= timeout {
                let detail = "waiting for the getter: the system holds no more rings that it has not seen".into();
                return Err(Error::TimedOut { ring: NAME.into(), timeout, detail });
            }
            std::thread::sleep(interrupt::allow(Duration::from_millis(5))?);
        }
        self.page().posts.fetch_add(1, SeqCst);
        self.wake_fd.raise_event();
        Ok((number, producer))
    }

    /// Changes after every post.
    pub(super) fn posts(&self) -> u64 {
        self.page().posts.load(SeqCst)
    }

    pub(super) fn collect(&self) -> Result<Option<Posted>> {
        match HandshakeMessage::recv(&self.collecting, NAME)? {
            Received::Message(HandshakeMessage::Post(offer, link, number)) => Ok(Some(Posted { number, offer, link })),
            Received::Message(_) => Err(Error::corrupt(NAME, "a handshake message out of turn")),
            Received::Nothing | Received::HangUp => Ok(None),
        }
    }
}

fn whole_file_lock() -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}
