//! Dropping the arrays that calls and loans have kept, in a program that makes no more calls.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use pyo3::prelude::*;
use warpring::bindings::{Chore, PerProcess};

use crate::holds::with_interpreter;
use crate::pool;
use crate::values::Streams;

/// With whether a thread is waiting for the interpreter's lock.
static TIDYING: PerProcess<(Chore, AtomicBool)> = PerProcess::new();

#[inline]
pub fn request() {
    TIDYING.get().0.request(|| look);
}

fn look() -> bool {
    let (has_passed, is_under_way) = (Streams::has_passed_holds(), &TIDYING.get().1);
    let is_due = has_passed == Some(true) || pool::has_returned();
    if is_due && !is_under_way.swap(true, SeqCst) {
        with_interpreter(move |py| {
            let_go(py);
            is_under_way.store(false, SeqCst);
            Ok(())
        });
    }
    is_due || has_passed.is_some()
}

pub fn let_go(py: Python) {
    pool::let_go(py);
    Streams::let_go_everywhere();
}
