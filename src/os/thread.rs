use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::Result;
use crate::error::During;

/// Starts a thread that takes no signals, so that the program's go to its own threads.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    // The new thread inherits the mask.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).during("block signals")?;
    let spawned = Builder::new().name(name.into()).spawn(run);
    _ = mask.thread_set_mask();
    spawned.during(format_args!("start the thread `{name}`"))
}
