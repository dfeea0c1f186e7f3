//! Keeping Python's arrays while a stream or a loan uses them. They are dropped by a later call, or else as a chore.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};

use crossbeam_queue::SegQueue;
use pyo3::prelude::*;
use warpring::bindings::{Chore, PerProcess, Progress};

use crate::holds::with_interpreter;
use crate::sync::lock;

/// Arrays, and the point until which queued work uses them. No Python code runs while it is locked, not even a
/// destructor.
type List = Arc<Mutex<VecDeque<(Progress, Vec<Py<PyAny>>)>>>;

/// One stays here after its end or group has gone, until it is empty.
static LISTS: PerProcess<Mutex<Vec<List>>> = PerProcess::new();
/// The arrays of loans that have ended.
static RETURNED: SegQueue<Vec<Py<PyAny>>> = SegQueue::new();
/// With whether a thread is waiting for the interpreter's lock.
static CHORE: PerProcess<(Chore, AtomicBool)> = PerProcess::new();

/// One end's or group's arrays that PyTorch's allocator does not own.
#[derive(Default)]
pub struct KeepAlive(OnceLock<List>);

impl KeepAlive {
    pub fn until(&self, progress: Progress, arrays: Vec<Py<PyAny>>) {
        let list = self.0.get_or_init(|| {
            let list = List::default();
            lock(LISTS.get()).push(list.clone());
            list
        });
        lock(list).push_back((progress, arrays));
        request_chore();
    }

    /// Drops those whose calls have run.
    #[inline]
    pub fn let_go(&self) {
        self.0.get().inspect(|list| drop_passed(list));
    }
}

/// A loan can end inside PyTorch's allocator, where no tensor may be freed. So its arrays wait for `drop_returned`.
pub struct LentArrays(pub Vec<Py<PyAny>>);

impl Drop for LentArrays {
    fn drop(&mut self) {
        RETURNED.push(std::mem::take(&mut self.0));
        request_chore();
    }
}

pub fn drop_returned(_: Python) {
    while RETURNED.pop().is_some() {}
}

/// The same, and what every end and group has kept, idle ones too.
pub fn drop_all_passed(py: Python) {
    drop_returned(py);
    lists().iter().for_each(drop_passed);
}

#[inline]
fn drop_passed(list: &List) {
    let mut list = lock(list);
    let passed = list.iter().take_while(|(progress, _)| progress.has_passed()).count();
    let _passed: Vec<_> = list.drain(..passed).collect();
    drop(list);
}

fn lists() -> Vec<List> {
    let mut lists = lock(LISTS.get());
    lists.retain(|list| Arc::strong_count(list) > 1 || !lock(list).is_empty());
    lists.clone()
}

#[inline]
fn request_chore() {
    CHORE.get().0.request(|| look);
}

/// It needs no interpreter, and says whether to look again.
fn look() -> bool {
    let has_passed = lists().iter().filter_map(|list| Some(lock(list).front()?.0.has_passed())).max();
    let (is_due, is_under_way) = (has_passed == Some(true) || !RETURNED.is_empty(), &CHORE.get().1);
    if is_due && !is_under_way.swap(true, SeqCst) {
        with_interpreter(move |py| {
            drop_all_passed(py);
            is_under_way.store(false, SeqCst);
            Ok(())
        });
    }
    is_due || has_passed.is_some()
}
