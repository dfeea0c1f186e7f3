//! An *enclosure* is the descriptors of the shared memory that an item names. They wait in the store as a slab's
//! does, under a segment that has no memory. Its `committed` counts them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::GpuPayload;
use crate::error::During;
use crate::os::Fd;
use crate::queue::list::Word;
use crate::queue::segments::{Kind, Segment};
use crate::queue::{QueueHandle, Room};
use crate::{Error, Result};

pub(super) const ENCLOSURE: Kind = Kind::Gpu(0);
/// One post takes no more, and the kernel limits those that wait in a user's sockets.
const MOST_DESCRIPTORS: u64 = 253;

impl QueueHandle {
    /// The payload's label is the enclosure's number. `None` if too many wait already.
    pub fn enclose(self: &Arc<Self>, descriptors: &[BorrowedFd]) -> Result<Option<GpuPayload>> {
        let room = Room::of_segment(self, self.claim(ENCLOSURE, 0)?);
        let (table, count) = (self.file.table(), descriptors.len() as u64);
        table[room.segment].committed.set(count);
        let is_enclosure = |segment: &&Segment| segment.is_on_gpu() && segment.suits(ENCLOSURE);
        let post = || {
            let copy = |file: &BorrowedFd| Fd::open(|| file.try_clone_to_owned()).during("duplicate a descriptor");
            self.post(room.segment, &descriptors.iter().map(copy).collect::<Result<Vec<_>>>()?)
        };
        let waiting: u64 = table.iter().filter(is_enclosure).map(|segment| segment.committed.get()).sum();
        match (waiting <= MOST_DESCRIPTORS).then(post) {
            Some(Ok(number)) => Ok(Some(GpuPayload { label: number.to_le_bytes().into(), room: Some(room) })),
            Some(Err(error @ Error::Interrupted)) => Err(error),
            _ => {
                table[room.segment].committed.set(0);
                Ok(None)
            }
        }
    }

    /// It comes before `take`. `None` if the item has been taken meanwhile.
    pub fn open_enclosure(&self, number: u64) -> Result<Option<Vec<OwnedFd>>> {
        self.file()?;
        let copy = |file: &Fd| file.as_fd().try_clone_to_owned().during("duplicate a descriptor");
        self.collect(number)?.map(|found| found.iter().map(copy).collect()).transpose()
    }
}
