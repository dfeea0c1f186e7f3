//! Finding a free segment in a time that does not grow with the table.
//!
//! Items are taken in the order in which they were put, so a process's own segments come free in the order in which it
//! claimed them. It keeps that order for each kind, and looks at a stretch of the table only when none is to be had.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use super::QueueHandle;
use super::list::{List, Word};
use super::segments::{Kind, MOST_SEGMENTS, Segment};
use crate::os::lock;
use crate::{Error, Result};

/// It looks at this many entries, or at one for each KiB that it is about to copy.
const LEAST_STRETCH: usize = 64;

#[derive(Default)]
pub(super) struct Claims(Mutex<HashMap<Kind, Claimed>>);

/// Only hints, since any process may claim a segment that is free.
#[derive(Default)]
struct Claimed {
    busy: VecDeque<usize>,
    /// The last is the most likely to be in the cache.
    free: Vec<usize>,
}

impl Claimed {
    fn newest_free(&mut self, table: &[Segment], writer: u64, taken: u64) -> Option<usize> {
        // One that a view or a put still has must not hold up those behind it.
        let mut skips = self.busy.len().min(2);
        while let Some(&index) = self.busy.front() {
            let segment = &table[index];
            if segment.is_free(taken) {
                self.free.push(index);
            } else if segment.last_writer.get() == writer {
                if segment.needed_until.get() > taken || skips == 0 {
                    break;
                }
                skips -= 1;
                self.busy.push_back(index);
            }
            self.busy.pop_front();
        }
        std::iter::from_fn(|| self.free.pop()).find(|&index| table[index].is_free(taken))
    }
}

impl QueueHandle {
    /// The index of a segment for `len` bytes, which this process has until it lets go.
    pub(super) fn claim(&self, kind: Kind, len: usize) -> Result<usize> {
        let (file, writer, mut claims) = (self.file()?, self.own.number, lock(&self.own.claims.0));
        let claimed = claims.entry(kind).or_default();
        loop {
            let (taken, table) = (file.taken()?, file.table());
            let own = claimed.newest_free(table, writer, taken);
            let found = own.filter(|&index| table[index].has_pages()).or_else(|| {
                let stretch = if table.len() == MOST_SEGMENTS { table.len() } else { LEAST_STRETCH.max(len >> 10) };
                let is_usable = |&index: &usize| table[index].suits(kind) && table[index].is_free(taken);
                let start = file.page().scanned.fetch_add(stretch as u64, Relaxed) as usize;
                let others = (0..stretch.min(table.len())).map(|step| (start + step) % table.len()).filter(is_usable);
                // The best one has pages, and this process has faulted them in.
                let faults = |&index: &usize| (!table[index].has_pages(), table[index].last_writer.get() != writer);
                own.into_iter().chain(others).min_by_key(faults)
            });
            claimed.free.extend(own.filter(|_| own != found));
            let index = match found {
                Some(index) => index,
                None if table.len() < MOST_SEGMENTS => {
                    file.page().segments.replace(table.len() as u64, table.len() as u64 + 1);
                    table.len()
                }
                None => {
                    let reason = format!("the queue's {MOST_SEGMENTS} segments are all in use");
                    return Err(Error::OutOfMemory { bytes: len as u64, kind: "host", reason });
                }
            };
            if file.claim(index, kind, writer, taken) {
                claimed.busy.push_back(index);
                return Ok(index);
            }
        }
    }
}
