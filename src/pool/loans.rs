//! The loans that are open in this process. A sender may drop a loan and its value at once, so this keeps both until
//! the receivers are done.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::os::chores::Chore;
use crate::os::fork::PerProcess;
use crate::os::lock;

/// Trying a loan on a GPU ring takes a copy from the GPU.
const MOST_IN_A_CHORE: usize = 64;

pub(crate) trait OpenLoan: Send + Sync {
    /// Lets its memory go if no receiver can read that any more, and says whether it has.
    fn try_settle(&self) -> bool;
}

static OPEN: PerProcess<Mutex<VecDeque<Arc<dyn OpenLoan>>>> = PerProcess::new();
static SETTLING: PerProcess<Chore> = PerProcess::new();

pub(crate) fn keep(loan: Arc<dyn OpenLoan>) {
    lock(OPEN.get()).push_back(loan);
    // For a sender that makes no more calls.
    SETTLING.get().request(|| || (settle(MOST_IN_A_CHORE), !lock(OPEN.get()).is_empty()).1);
}

/// Tries up to `most` of them, starting with those that were tried longest ago.
pub fn settle(most: usize) {
    let count = lock(OPEN.get()).len().min(most);
    for _ in 0..count {
        // Outside the lock, since freeing a value can run any code.
        let Some(loan) = lock(OPEN.get()).pop_front() else { break };
        if !loan.try_settle() {
            keep(loan);
        }
    }
}
