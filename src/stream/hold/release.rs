//! Who lets a held stream go, and how a wait for that stream hears of the failure.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{FailureHold, Owner};
use crate::cuda::StreamHandle;
use crate::error::Id;
use crate::{Error, Result, wait};

/// A shorter wait does not look for other ends' holds, which takes a lock.
const LOOK_AROUND_AFTER: Duration = Duration::from_millis(2);

/// Who lets a held stream go.
#[derive(Clone, Copy)]
pub enum Release {
    /// Any call that returns the error.
    ByError,
    /// A language that can also raise the error in a thread that makes no call. This makes its `Notifier`.
    ByBinding(fn() -> Box<dyn Notifier>),
}

/// Lives for as long as one stream is held, and is asked again and again.
pub trait Notifier {
    /// Tells the program and frees the stream, if it must and can. Failing when `is_overdue` ends the process.
    fn tell(&mut self, cause: &Error, is_overdue: bool) -> bool;

    /// When it is overdue, where the call's timeout would say `usual`.
    fn patience(&self, usual: Duration) -> Duration {
        usual
    }
}

static OF_PROCESS: std::sync::OnceLock<Release> = std::sync::OnceLock::new();

impl Release {
    /// A binding calls it before it makes an end or a group.
    pub fn use_in_this_process(self) {
        _ = OF_PROCESS.set(self);
    }

    pub(crate) fn of_process() -> Self {
        *OF_PROCESS.get().unwrap_or(&Self::ByError)
    }

    /// For a new end or group. `None` if it is not to hold its stream.
    pub fn by_default() -> Result<Option<Self>> {
        match std::env::var_os("WARPRING_ON_FAILURE").unwrap_or_default() {
            way if way.is_empty() || way == "hold" => Ok(Some(Self::of_process())),
            way if way == "fill" => Ok(None),
            way => {
                Err(Error::invalid(format!("WARPRING_ON_FAILURE must be 'hold' or 'fill', not '{}'", way.display())))
            }
        }
    }
}

impl FailureHold {
    /// Its owner is returning the error.
    pub(crate) fn note_error(self: &Arc<Self>) {
        if matches!(self.release, Release::ByError) {
            Self::free_told(std::slice::from_ref(self));
        }
    }

    /// The same for the consumer or the group that has this id.
    pub(crate) fn note_error_of(id: Id) {
        let is_its = |hold: &&Arc<Self>| matches!(hold.owner, Owner::Consumer(own) | Owner::Group(own, _) if own == id);
        Self::all().iter().filter(is_its).for_each(Self::note_error);
    }

    /// Whether a wait for the stream must end now. The waiter then returns the error, whatever this says.
    pub(super) fn ends_wait(self: &Arc<Self>) -> bool {
        let is_stalled = self.is_stalled();
        if is_stalled {
            self.note_error();
        }
        is_stalled && matches!(self.release, Release::ByBinding(_))
    }

    /// The failure of another end or group that holds `stream`, which no binding will report.
    fn report_other(own: Option<&Arc<Self>>, stream: StreamHandle) -> Result<()> {
        let is_in_the_way = |hold: &&Arc<Self>| {
            matches!(hold.release, Release::ByError)
                && hold.stream.load(Relaxed) == stream.0.addr()
                && own.is_none_or(|own| !Arc::ptr_eq(own, hold))
        };
        let report = |hold: &Arc<Self>| hold.stalled_by().inspect(|_| hold.note_error());
        Self::all().iter().filter(is_in_the_way).find_map(report).map_or(Ok(()), Err)
    }
}

/// Waits for work on `stream`, or until `own` holds it. The caller then checks for a failure of its own.
pub(crate) fn await_stream(
    stream: StreamHandle,
    own: Option<&Arc<FailureHold>>,
    mut is_done: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let started = Instant::now();
    wait::for_gpu(|| {
        if is_done()? || own.is_some_and(FailureHold::ends_wait) {
            return Ok(true);
        }
        if started.elapsed() < LOOK_AROUND_AFTER {
            Ok(false)
        } else {
            FailureHold::report_other(own, stream).map(|()| false)
        }
    })
}
