//! Values that are dropped once an event has passed: by whoever comes by, or else as a chore.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use super::captures;
use crate::Error;
use crate::cuda::{Event, Gpu};
use crate::os::chores::Chore;
use crate::os::fork::PerProcess;
use crate::os::lock;

/// With so many that have not passed, a GPU's last fence is moved, and no new one is made.
const MOST_FENCES: usize = 8;

pub(crate) enum Until {
    Passed(Event),
    /// For work that the library did not launch.
    AllWork,
}

type Value = Box<dyn Send>;

struct Batch {
    event: Arc<Event>,
    is_fence: bool,
    values: Vec<Value>,
}

#[derive(Default)]
struct Deferred {
    unfenced: Vec<(Gpu, Vec<Value>)>,
    waiting: Vec<Batch>,
}

static DEFERRED: PerProcess<(Mutex<Deferred>, Chore)> = PerProcess::new();
thread_local!(static IS_SWEEPING: Cell<bool> = const { Cell::new(false) });

fn state() -> &'static Mutex<Deferred> {
    &DEFERRED.get().0
}

pub(super) fn add(gpu: Gpu, until: Until, value: Value) {
    let Deferred { unfenced, waiting } = &mut *lock(state());
    match (until, unfenced.iter_mut().find(|(other, _)| *other == gpu)) {
        (Until::Passed(event), _) => waiting.push(Batch { event: event.into(), is_fence: false, values: vec![value] }),
        (Until::AllWork, Some((_, values))) => values.push(value),
        (Until::AllWork, None) => unfenced.push((gpu, vec![value])),
    }
}

/// How many values wait for a capture to end.
pub(crate) fn unfenced() -> usize {
    lock(state()).unfenced.iter().map(|(_, values)| values.len()).sum()
}

/// Whether this thread is dropping a value from here.
pub(super) fn is_sweeping() -> bool {
    IS_SWEEPING.get()
}

/// Frees nothing and makes no fence during `work`, which may so allocate inside a capture that nobody has reported.
pub(crate) fn put_off<T>(work: impl FnOnce() -> T) -> T {
    let was_sweeping = IS_SWEEPING.replace(true);
    let done = work();
    IS_SWEEPING.set(was_sweeping);
    sweep(false);
    done
}

/// Drops what has passed, and says whether more is on its way. It never waits.
pub(super) fn sweep(presumes_no_capture: bool) -> bool {
    if IS_SWEEPING.replace(true) {
        return true;
    }
    let (is_waiting, is_unfenced) = loop {
        captures::outside(presumes_no_capture, || lock(state()).fence());
        let mut deferred = lock(state());
        let passed: Vec<_> = deferred.waiting.extract_if(.., |batch| batch.event.is_over()).collect();
        if passed.is_empty() {
            break (!deferred.waiting.is_empty(), !deferred.unfenced.is_empty());
        }
        // Dropping one may defer another.
        drop(deferred);
    };
    IS_SWEEPING.set(false);
    if is_waiting || is_unfenced && captures::are_watched() {
        // Each sweep asks for the next.
        DEFERRED.get().1.request(|| || (sweep(false), false).1);
    }
    is_waiting
}

/// Waits for the GPU, which is safe only while no end is busy.
pub(super) fn await_all() {
    // The driver refuses to wait during a capture. After any other error nothing runs any more.
    let is_over = |waited| !matches!(waited, Err(Error::Cuda { code: 900..=908, .. }));
    loop {
        sweep(true);
        let Some(event) = lock(state()).waiting.first().map(|batch| batch.event.clone()) else { break };
        if !is_over(event.gpu().enter_aside().and_then(|_entered| event.synchronize())) {
            return;
        }
    }
    // The oldest driver has no fences.
    let unfenced = std::mem::take(&mut lock(state()).unfenced);
    for (gpu, values) in unfenced {
        if !captures::outside(true, || gpu.synchronize()).is_some_and(is_over) {
            lock(state()).unfenced.push((gpu, values));
        }
    }
}

impl Deferred {
    fn fence(&mut self) {
        self.unfenced.retain_mut(|(gpu, values)| {
            let mut fences = self.waiting.iter_mut().filter(|batch| batch.is_fence && batch.event.gpu() == *gpu);
            if let Some(last) = fences.nth(MOST_FENCES - 1) {
                return last.event.follow_all_work().map(|()| last.values.append(values)).is_err();
            }
            let batch = |event: Event| Batch { event: event.into(), is_fence: true, values: std::mem::take(values) };
            Event::after_all_work(*gpu).map(batch).map(|batch| self.waiting.push(batch)).is_err()
        });
    }
}
