//! The thread that times the waits of GPUs and of rings, and warns of a long wait. It lives while the process has a
//! group, makes no CUDA call and touches only host memory.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::page::now;
use super::reading::{Reading, late_on_gpu};
use super::writer::{State, Waiting};
use super::{Act, Ranks, telling};
use crate::Result;
use crate::layout::{Driver, End};
use crate::memory::RingMemory;
use crate::os::fork::PerProcess;
use crate::os::{lock, spawn};
use crate::rendezvous::Shared;

const PAUSE: Duration = Duration::from_millis(100);
const WARN_AFTER: Duration = Duration::from_secs(60);
/// A healthy job has shorter waits all the time, so Ctrl-C says nothing of them.
const WORTH_EXPLAINING: Duration = Duration::from_millis(500);
/// In nanoseconds: more than two clocks drift apart in a pause.
const DRIFT: u64 = 10_000;

/// `None` while there is no thread.
static SAMPLED: PerProcess<Mutex<Option<Vec<Sampled>>>> = PerProcess::new();
static IS_ASKED: AtomicBool = AtomicBool::new(false);

struct Sampled {
    state: Arc<State>,
    /// The call in which the GPU was waiting.
    waiting_in: Option<u64>,
}

pub(super) fn add(state: &Arc<State>) -> Result<()> {
    let mut all = lock(SAMPLED.get());
    if all.is_none() {
        spawn("warpring log", run)?;
    }
    state.page().sampled.gpu_since.store(now(), Relaxed);
    all.get_or_insert_default().push(Sampled { state: state.clone(), waiting_in: None });
    Ok(())
}

pub(super) fn remove(state: &Arc<State>) {
    lock(SAMPLED.get()).iter_mut().for_each(|all| all.retain(|other| !Arc::ptr_eq(&other.state, state)));
}

/// Has `explain_waits` run soon. A signal's handler may call it.
pub fn ask_to_explain_waits() {
    IS_ASKED.store(true, Relaxed);
}

/// Logs a warning that says whom this process is waiting for, if it has been for a while.
pub fn explain_waits() {
    static EXPLAINED: AtomicU64 = AtomicU64::new(0);
    // One key press can reach it by two ways.
    let is_new = |_: &_| now() - EXPLAINED.swap(now(), Relaxed) > WORTH_EXPLAINING.as_nanos() as u64;
    longest_wait().filter(|&(_, waited)| waited >= WORTH_EXPLAINING).filter(is_new).inspect(|(state, _)| warn(state));
}

/// Only where there is a wait does it give the log that has it.
fn longest_wait() -> Option<(Arc<State>, Duration)> {
    let wait_of = |sampled: &Sampled| sampled.waited().map(|waited| (sampled.state.clone(), waited));
    lock(SAMPLED.get()).iter().flatten().filter_map(wait_of).max_by_key(|&(_, waited)| waited)
}

fn warn(state: &State) {
    telling::of_own_wait(state).inspect(|text| tracing::warn!(target: "warpring::stuck", "{text}"));
}

fn warn_after() -> Duration {
    // A test cannot wait a minute.
    let for_tests = std::env::var("WARPRING_TEST_WARN_MS").ok().filter(|_| cfg!(debug_assertions));
    for_tests.and_then(|ms| ms.parse().ok()).map_or(WARN_AFTER, Duration::from_millis)
}

fn run() {
    let (limit, mut has_warned) = (warn_after(), false);
    loop {
        std::thread::sleep(PAUSE);
        let mut guard = lock(SAMPLED.get());
        guard.take_if(|all| all.is_empty());
        let Some(all) = &mut *guard else { return };
        all.iter_mut().for_each(Sampled::sample);
        let is_stuck = all.iter().filter_map(Sampled::waited).any(|waited| waited >= limit);
        drop(guard);
        if is_stuck && !has_warned {
            longest_wait().inspect(|(state, _)| warn(state));
        }
        has_warned = is_stuck;
        if IS_ASKED.swap(false, Relaxed) {
            explain_waits();
        }
    }
}

impl Sampled {
    /// How long its oldest wait has lasted.
    fn waited(&self) -> Option<Duration> {
        let page = self.state.page();
        let since = Reading::waiting_since(page).filter(|_| page.head.ended.load(Relaxed) == 0)?;
        Some(Duration::from_nanos(now().saturating_sub(since)))
    }

    fn sample(&mut self) {
        let page = self.state.page();
        if page.gpu.has_failed.load(Relaxed) != 0 {
            self.state.end();
        }
        if page.head.ended.load(Relaxed) != 0 {
            return;
        }
        let waiting_in = (!late_on_gpu(page).is_empty()).then(|| page.gpu.count.load(Relaxed));
        if std::mem::replace(&mut self.waiting_in, waiting_in) != waiting_in || waiting_in.is_none() {
            page.sampled.gpu_since.store(now(), Relaxed);
        }
        if let came @ 1.. = page.gpu.came.load(Relaxed) {
            let (known, bound) = (page.sampled.gpu_clock.load(Relaxed), now().wrapping_sub(came));
            let drifted = known.wrapping_add(DRIFT);
            let is_closer = known == 0 || (bound.wrapping_sub(drifted) as i64) < 0;
            page.sampled.gpu_clock.store(if is_closer { bound } else { drifted }, Relaxed);
        }
        lock(&self.state.rings).retain_mut(|ring| ring.sample(&self.state));
    }
}

/// One end of a ring between two ranks.
pub(super) struct RingWait {
    peer: usize,
    memory: Weak<RingMemory>,
    end: End,
    /// What it was waiting for, and when that was first seen.
    seen: Option<(u64, u64)>,
    noted: Option<Waiting>,
}

impl RingWait {
    pub fn new(peer: usize, end: &Shared) -> Self {
        Self { peer, memory: Arc::downgrade(&end.memory), end: end.end, seen: None, noted: None }
    }

    /// Says whether the ring is still there.
    fn sample(&mut self, state: &Arc<State>) -> bool {
        let Some(memory) = self.memory.upgrade() else { return false };
        let page = memory.page(self.end);
        // A kernel never takes its note back, but it repeats it for as long as it waits.
        let is_cpu_s = page.driver() == Some(Driver::Cpu);
        let position = if is_cpu_s { page.waiting.load(Relaxed) } else { page.waiting.swap(0, Relaxed) };
        let park = Some(page.park.load(Relaxed)).filter(|&park| park as u32 != 0);
        let awaited = park.or((position != 0).then_some(position)).filter(|_| page.state.load(Relaxed) == 0);
        match self.seen {
            Some((before, since)) if awaited == Some(before) => {
                let act = Act::transfer(self.end.is_producer(), Some(self.peer), 0, 0);
                let note = || Waiting::new(state, act, Ranks::from_iter([self.peer]), since).adding_an_entry();
                self.noted.get_or_insert_with(note);
            }
            _ => (self.seen, self.noted) = (awaited.map(|awaited| (awaited, now())), None),
        }
        true
    }
}
