//! What one rank or end has asked for and used, and how it gives that back.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::demand::{Demand, Entry, Footprint, fair_cap, free_cap};
use super::ledger::Ledger;
use crate::Gpu;
use crate::cuda::reclaim::{Activity, Work};
use crate::cuda::{Event, StreamHandle};
use crate::os::fork;

/// Its share is kept free for at least this long, so that a group with one call in each step of a job finds it.
const REMEMBERED: Duration = Duration::from_secs(10);
/// Until it asks again, if others hold some of its fair share, and if that share is less than it wants.
const RETRY_FOR_SHARE: Duration = Duration::from_millis(10);
const RETRY_FOR_MORE: Duration = Duration::from_secs(1);
/// Of a race with others who raise their entries.
const ROUNDS: usize = 4;

/// What a launch reads with no lock. It changes only while its `Activity` is locked.
#[derive(Default)]
pub(super) struct Allowance {
    /// A `Demand`.
    pub granted: AtomicU64,
    /// It has changed streams since the checkpoint, so it is counted as on one of its own.
    pub has_moved: AtomicBool,
}

struct Graph {
    demand: Demand,
    /// It lives as long as the graph can run.
    life: Weak<()>,
}

pub(super) struct Account {
    pub allowance: Arc<Allowance>,
    pub activity: Weak<Mutex<Activity>>,
    /// `None` while it wants nothing.
    pub row: Option<usize>,
    entry: Entry,
    stream: Option<u64>,
    /// Once this has passed, only `used` and the graphs' are held.
    checkpoint: Option<Event>,
    used: Demand,
    /// What its eager work holds.
    eager: Demand,
    /// By the id of its capture.
    graphs: HashMap<u64, Graph>,
    /// What it has asked for, and since when.
    recent: (Demand, Instant),
    /// The last answer, and until when it stands.
    cap: (u32, Instant),
    has_share: bool,
}

impl Account {
    pub fn new(party: u64, members: usize, activity: Weak<Mutex<Activity>>) -> Self {
        let (entry, now) = (Entry { party, members: members as u64, ..Entry::default() }, Instant::now());
        let (allowance, row, stream, checkpoint, used, eager, graphs) = Default::default();
        let (recent, cap) = ((Demand::NONE, now), (1, now));
        Self { allowance, activity, row, entry, stream, checkpoint, used, eager, graphs, recent, cap, has_share: true }
    }

    pub fn may_give_back(&self) -> bool {
        self.entry.wanted != self.captured()
    }

    fn captured(&self) -> Demand {
        self.graphs.values().fold(Demand::NONE, |all, graph| all.with(graph.demand))
    }

    /// For a capture that is new to it, gives what that graph must keep.
    pub fn add_graph(&mut self, capture: u64) -> Option<Arc<()>> {
        let life = (!self.graphs.contains_key(&capture)).then(Arc::default)?;
        self.graphs.insert(capture, Graph { demand: Demand::NONE, life: Arc::downgrade(&life) });
        Some(life)
    }

    /// Gives back what only graphs that are gone have needed. It makes no CUDA call.
    pub fn forget_graphs(&mut self, ledger: &Ledger) {
        let has_lost = self.graphs.extract_if(|_, graph| graph.life.strong_count() == 0).count() > 0;
        if let Some(row) = self.row.filter(|_| has_lost) {
            self.entry.held = self.captured().with(self.eager);
            ledger.write(row, self.entry);
        }
    }

    /// Whether others held some of its fair share when it last asked.
    pub fn lacks_share(&self) -> bool {
        !self.has_share
    }

    /// A graph is taken to run beside just those that its maker's eager calls ran beside.
    pub fn note_stream(&mut self, stream: StreamHandle, is_capturing: bool) {
        let key = if stream.is_per_thread() { fork::random() } else { fork::process_token() ^ stream.0 as u64 };
        if self.stream.is_none() || !is_capturing && self.stream != Some(key) {
            self.allowance.has_moved.store(self.stream.is_some(), Relaxed);
            self.entry.stream = if self.stream.replace(key).is_some() { fork::random() } else { key };
            self.cap.1 = Instant::now();
        }
    }

    /// What a launch may follow on its stream.
    fn before(&self, capture: Option<u64>) -> Demand {
        capture.and_then(|id| self.graphs.get(&id)).map_or(self.used, |graph| graph.demand.with(self.used))
    }

    /// The last answer, if that will do for `grid`.
    pub fn standing_cap(&self, grid: Footprint, capture: Option<u64>) -> Option<u32> {
        let (cap, until) = self.cap;
        let is_known = self.recent.0.covers(grid.demand()) && self.before(capture).covers(grid.within(cap).demand());
        (is_known && Instant::now() < until).then_some(cap)
    }

    /// Finds a cap for `grid`, and holds that much.
    pub fn ask(&mut self, ledger: &Ledger, grid: Footprint, capture: Option<u64>, budget: u32) -> u32 {
        self.recent.0 = self.recent.0.with(grid.demand());
        self.entry.wanted = self.entry.wanted.with(grid.demand());
        self.row = self.row.or_else(|| ledger.add());
        let Some(row) = self.row else { return 1 };
        let caps = |most| {
            let (rows, entries) = ledger.read();
            let fair = fair_cap(&entries, budget);
            let own = rows.iter().position(|&other| other == row);
            (own.map_or(1, |own| free_cap(&entries, (own, self.before(capture)), grid, budget, fair.min(most))), fair)
        };
        let holding = |cap| Entry { held: self.entry.held.with(grid.within(cap).demand()), ..self.entry };
        ledger.write(row, self.entry);
        let (mut cap, mut fair) = caps(u32::MAX);
        for round in 1..=ROUNDS {
            ledger.write(row, holding(cap));
            if holding(cap) == self.entry {
                break;
            }
            let before = grid.within(cap);
            (cap, fair) = caps(cap);
            if grid.within(cap) == before {
                break;
            }
            cap = if round < ROUNDS { cap } else { 1 };
        }
        self.entry = holding(cap);
        ledger.write(row, self.entry);
        self.has_share = grid.within(cap) == grid.within(fair);
        self.cap = (cap, Instant::now() + if self.has_share { RETRY_FOR_MORE } else { RETRY_FOR_SHARE });
        cap
    }

    pub fn note_launch(&mut self, grid: Footprint, capture: Option<u64>) {
        let granted = match capture.and_then(|id| self.graphs.get_mut(&id)) {
            Some(graph) => &mut graph.demand,
            None => {
                self.eager = self.eager.with(grid.demand());
                &mut self.used
            }
        };
        *granted = granted.with(grid.demand());
        self.allowance.granted.store(bytemuck::cast(*granted), Relaxed);
    }

    /// Gives back what only finished work has needed. `last` ends its eager work, and its `Activity` is locked.
    pub fn review(&mut self, ledger: &Ledger, gpu: Gpu, last: Option<&Work>) {
        let Some(row) = self.row else { return };
        let is_idle = last.is_none_or(|work| work.is_done(gpu));
        if !is_idle && self.checkpoint.as_ref().is_some_and(|event| !event.is_over()) {
            return;
        }
        if is_idle || self.checkpoint.is_some() {
            self.eager = if is_idle { Demand::NONE } else { self.used };
            self.entry.held = self.captured().with(self.eager);
            let is_settled = is_idle || !self.allowance.has_moved.load(Relaxed);
            self.entry.stream = self.stream.filter(|_| is_settled).unwrap_or(self.entry.stream);
        }
        self.checkpoint = last.filter(|_| !is_idle).and_then(|work| work.end_with(gpu, |_| Ok(())).ok());
        self.used = Demand::NONE;
        self.allowance.granted.store(0, Relaxed);
        self.allowance.has_moved.store(false, Relaxed);
        if self.recent.1.elapsed() > REMEMBERED {
            self.entry.wanted = self.entry.held.with(self.recent.0);
            self.recent = (Demand::NONE, Instant::now());
        }
        ledger.write(row, self.entry);
        self.row.take_if(|_| self.entry.wanted == Demand::NONE).inspect(|&row| ledger.remove(row));
    }
}
