//! Allocating for a message while it is still on its way. A ring mostly carries one form of value again and
//! again, and a framework takes about as long to make an array as a launch takes.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use warpring::bindings::Leaf;

use super::{Array, Streams, blank};
use crate::sync::lock;

/// A wrong guess wastes no more than this.
const MOST_BYTES: usize = 1 << 20;
const MOST_LEAVES: usize = 64;

/// The last message's leaves, and whether the one before it had the same.
#[derive(Default)]
pub struct Forecast(Mutex<(Arc<[Leaf]>, bool)>);

/// The leaves that are expected, and arrays for them.
#[derive(Default)]
pub struct Room<'py>(Option<(Arc<[Leaf]>, Vec<Array<'py>>)>);

impl Forecast {
    #[inline]
    pub fn make_room<'py>(&self, py: Python<'py>, streams: &Streams) -> PyResult<Room<'py>> {
        let (leaves, repeats) = lock(&self.0).clone();
        Ok(Room(repeats.then(|| blanks(py, &leaves, streams)).transpose()?.map(|arrays| (leaves, arrays))))
    }

    #[inline]
    pub fn arrays_for<'py>(
        &self,
        py: Python<'py>,
        leaves: &[Leaf],
        room: Room<'py>,
        streams: &Streams,
    ) -> PyResult<Vec<Array<'py>>> {
        let is_small = leaves.len() <= MOST_LEAVES && leaves.iter().all(|leaf| leaf.len <= MOST_BYTES / leaves.len());
        let mut last = lock(&self.0);
        let repeats = *last.0 == *leaves;
        if !repeats {
            last.0 = if is_small { leaves.into() } else { Arc::default() };
        }
        last.1 = repeats;
        // Another thread may have changed the forecast since the room was made.
        let room = room.0.filter(|(expected, _)| repeats && Arc::ptr_eq(expected, &last.0));
        drop(last);
        room.map_or_else(|| blanks(py, leaves, streams), |(_, arrays)| Ok(arrays))
    }
}

fn blanks<'py>(py: Python<'py>, leaves: &[Leaf], streams: &Streams) -> PyResult<Vec<Array<'py>>> {
    leaves.iter().map(|leaf| blank(py, leaf, streams)).collect()
}
