//! What we know of each of NCCL's communicators.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use warpring::bindings::PerProcess;
use warpring::bindings::nccl::{Comm, Lineage, Served};

use crate::entry::lock;

pub struct Entry {
    pub lineage: Lineage,
    pub max_blocks: Option<u32>,
    /// Set when its set-up has ended.
    pub served: OnceLock<Option<Served>>,
    /// The communicators that are being made from it without blocking.
    pub unborn: AtomicUsize,
    /// Its group has been aborted, so NCCL answers its calls.
    pub is_withdrawn: AtomicBool,
    /// NCCL is about to free it.
    pub has_ended: AtomicBool,
}

/// A communicator, and what we know of it.
pub type Row = (Comm, Arc<Entry>);

static TABLE: PerProcess<Mutex<Vec<Row>>> = PerProcess::new();

impl Entry {
    pub fn new(lineage: Lineage, max_blocks: Option<u32>) -> Arc<Self> {
        let (served, unborn, is_withdrawn, has_ended) = Default::default();
        Arc::new(Self { lineage, max_blocks, served, unborn, is_withdrawn, has_ended })
    }

    /// It waits for the set-up, in case the program has not.
    #[inline]
    pub fn group(&self) -> Option<&Served> {
        self.served.wait().as_ref().filter(|_| !self.is_withdrawn.load(Relaxed))
    }
}

#[inline]
pub fn find(comm: Comm) -> Option<Arc<Entry>> {
    lock(TABLE.get()).iter().find(|(own, _)| *own == comm).map(|(_, entry)| entry.clone())
}

pub fn insert(comm: Comm, entry: &Arc<Entry>) {
    remove(comm);
    lock(TABLE.get()).push((comm, entry.clone()));
}

pub fn remove(comm: Comm) -> Option<Arc<Entry>> {
    lock(TABLE.get()).extract_if(.., |(own, _)| *own == comm).next().map(|(_, entry)| entry)
}

pub fn all() -> Vec<Arc<Entry>> {
    lock(TABLE.get()).iter().map(|(_, entry)| entry.clone()).collect()
}
