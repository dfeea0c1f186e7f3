//! How a rank's tagged messages fail, and end.

use std::sync::Arc;
use std::time::Duration;

use super::Matcher;
use super::gpu_routes::Inbound;
use super::posted::Route;
use crate::os::lock;
use crate::stream::FailureHold;
use crate::{Error, Result, wait};

impl Matcher {
    /// Fails once a wait has ended everything or a kernel has failed, as each later posting does.
    #[inline]
    pub fn check(&self) -> Result<()> {
        let shared = self.shared()?;
        shared.check_gpus().and(shared.failure.get().cloned().map_or(Ok(()), Err))
    }

    #[inline]
    pub(crate) fn check_gpus(&self) -> Result<()> {
        self.shared()?.check_gpus()
    }

    pub fn has_failed(&self) -> bool {
        self.shared().map_or(true, |shared| shared.failure.get().or(shared.gpu_watch.failure.get()).is_some())
    }

    /// Whether all that is queued on a GPU has run, apart from replays.
    pub fn is_done(&self) -> Result<bool> {
        self.shared()?.is_done()
    }

    /// Waits until that is so, or a kernel has failed.
    pub fn synchronize(&self) -> Result<()> {
        wait::for_gpu(|| self.is_done().and_then(|is_done| self.check_gpus().map(|()| is_done)))
    }

    /// Fails the waiting receives, and gives the sends and the queued work `timeout` to finish. If they do not, it gives
    /// up and says no. The error is a kernel's failure of which the program has not heard.
    pub fn close(&self, timeout: Duration) -> Result<bool> {
        let Ok(shared) = self.shared() else { return Ok(true) };
        let is_news = !self.has_failed() && !self.holds().iter().any(|hold| hold.was_reported());
        let error = lock(&shared.posted).close(shared.peers.member().closed_here());
        let is_drained = wait::poll_until(timeout, || {
            // First, and again for rings that come late: two ranks whose sends nobody wants would wait for each other.
            shared.stop_receiving(&error, true);
            let has_sent = shared.peers.member().peers().all(|peer| !lock(&shared.posted).has_work(Route::To(peer)));
            let is_done = has_sent && shared.is_done()?;
            shared.check_gpus().map(|()| is_done.then_some(()))
        });
        shared.stop(error, matches!(is_drained, Ok(Some(()))));
        match is_drained {
            Err(Error::Interrupted) | Ok(None) => Ok(false),
            Err(failure) if is_news && !shared.gpu_watch.has_failed_behind_another() => Err(failure),
            _ => Ok(true),
        }
    }

    /// Ends every transfer now. Unless it has closed, that ends the group as a failure.
    pub fn give_up(&self) {
        _ = self.shared().map(|shared| shared.stop(shared.peers.member().closed_here(), false));
    }

    /// The same, and the streams go on that its failures hold.
    pub fn abort(&self) {
        let Ok(shared) = self.shared() else { return };
        // First, since a step may be blocked in the driver behind one of them.
        shared.gpu_watch.note_abort();
        self.give_up();
        _ = shared.check_gpus();
        shared.inbound.iter().for_each(|route| drop(lock(route).take()));
        shared.outbound.iter().for_each(|route| drop(lock(route).take()));
    }

    /// Of its receives.
    pub fn holds(&self) -> Vec<Arc<FailureHold>> {
        let routes = self.shared().into_iter().flat_map(|shared| &shared.inbound);
        routes.flat_map(|route| Vec::from_iter(lock(route).iter().flat_map(Inbound::holds))).collect()
    }

    /// As a drop does.
    pub(crate) fn end(&self) {
        if !std::thread::panicking() {
            _ = self.close(Duration::ZERO);
        }
        self.abort();
    }

    pub(super) fn fail(&self, error: Error) {
        let error = self.0.failure.get_or_init(|| error);
        self.0.stop(error.clone(), false);
    }
}

impl Drop for Matcher {
    fn drop(&mut self) {
        self.end();
    }
}
