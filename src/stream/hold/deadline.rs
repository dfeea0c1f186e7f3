//! The monitor sees a hold begin, and a thread then keeps its deadline.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::{FailureHold, Release, Stall};
use crate::os::spawn;
use crate::stream::tick::TICK;

impl FailureHold {
    /// The monitor's job.
    pub(super) fn look(self: &Arc<Self>) {
        let is_stalled = self.site.try_read().is_ok_and(|site| site.as_deref().and_then(Self::stall_at).is_some());
        if is_stalled && !self.has_keeper.swap(true, Relaxed) {
            let hold = self.clone();
            let keep = move || {
                hold.keep_deadline();
                hold.has_keeper.store(false, Relaxed);
            };
            // If no thread can be had, the next tick tries again.
            _ = spawn("warpring hold", keep).inspect_err(|_| self.has_keeper.store(false, Relaxed));
        }
    }

    fn keep_deadline(&self) {
        let (since, mut first) = (Instant::now(), None);
        let mut teller = if let Release::ByBinding(make) = self.release { Some(make()) } else { None };
        while let Some(stall) = self.with_site(Self::stall_at).filter(|it| *first.get_or_insert(it.told) == it.told) {
            let patience = teller.as_ref().map_or(stall.patience, |teller| teller.patience(stall.patience));
            let is_overdue = since.elapsed() >= patience;
            if !teller.as_mut().is_some_and(|teller| teller.tell(&stall.cause, is_overdue)) && is_overdue {
                end_process(&Stall { patience, ..stall });
            }
            std::thread::sleep(TICK);
        }
    }
}

/// With no handler run, since one might save what the failed call has spoiled.
fn end_process(Stall { cause, patience, .. }: &Stall) -> ! {
    let text = format!("warpring: ending the process, since no thread could be told for {patience:?} that {cause}\n");
    // Another thread may hold the lock of `stderr`.
    _ = nix::unistd::write(std::io::stderr(), text.as_bytes());
    // SAFETY: it never returns.
    unsafe { nix::libc::_exit(1) }
}
