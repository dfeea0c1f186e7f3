//! A rank's own side of its log.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};

use super::act::Sort;
use super::file::{LogView, OwnPage};
use super::page::{Entry, LogPage, MAGIC, WaitNote, now, peek};
use super::sampler::{self, RingWait};
use super::{Act, Ranks};
use crate::Result;
use crate::group::MOST_RANKS;
use crate::group::plan::{Call, Topic, mix};
use crate::layout::write_words;
use crate::os::fork::ParentOnly;
use crate::os::{Fd, Mapping, lock};
use crate::rendezvous::{Name, Shared};

/// A wait that has no entry of its own gets one if it lasts this many nanoseconds.
const WORTH_AN_ENTRY: u64 = 1_000_000;

/// Stands for the folder that `WARPRING_DIR` names, however it is spelt.
pub(crate) fn chosen_folder() -> Option<u64> {
    let found = Name::chosen_directory().and_then(|_| std::fs::metadata(Name::directory().ok()?).ok())?;
    Some(mix(mix(found.dev()) ^ found.ino()))
}

/// Any thread may use it, but only one at a time for collectives.
pub struct Log(pub(super) ParentOnly<Arc<State>>);

/// What the sampler shares.
pub(super) struct State {
    own: OwnPage,
    pub group: u64,
    pub rank: usize,
    pub peers: [OnceLock<LogView>; MOST_RANKS],
    pub rings: Mutex<Vec<RingWait>>,
}

impl Log {
    /// `group` is the same in all its ranks. There is a global rank for each.
    pub(crate) fn new(
        group: u64,
        (name, description): (&str, &str),
        rank: usize,
        global_ranks: &[usize],
    ) -> Result<Self> {
        let own = OwnPage::new()?;
        let head = &own.page().head;
        let place = [group, std::process::id().into(), rank as u64, global_ranks.len() as u64];
        [&head.group, &head.pid, &head.rank, &head.size]
            .iter()
            .zip(place)
            .for_each(|(word, value)| word.store(value, Relaxed));
        head.global_ranks.iter().zip(global_ranks).for_each(|(word, &global)| word.store(global as u64, Relaxed));
        head.name.set(name);
        head.description.set(description);
        head.folder.store(chosen_folder().unwrap_or(0), Relaxed);
        head.magic.store(MAGIC, Release);
        let state = Arc::new(State { own, group, rank, peers: Default::default(), rings: Mutex::default() });
        sampler::add(&state).map(|()| Self(ParentOnly::new(state)))
    }

    #[inline]
    fn page(&self) -> &LogPage {
        self.0.page()
    }

    pub(crate) fn describe(&self, description: &str) {
        if !self.0.is_inherited() {
            self.page().head.description.set(description);
        }
    }

    /// Its group has those `ranks` of `parent`'s.
    pub(crate) fn expect(&self, parent: &Self, ranks: &[usize]) {
        for (word, &rank) in self.page().head.pids.iter().zip(ranks) {
            parent.0.page_of(rank).inspect(|page| word.store(peek(&page.head.pid), Relaxed));
        }
    }

    /// Observers leave it out from now on.
    pub(crate) fn retire(&self) {
        if !self.0.is_inherited() {
            self.end();
            self.page().head.is_dropped.store(1, Relaxed);
            sampler::remove(&self.0);
            // Their notes keep the state.
            lock(&self.0.rings).clear();
        }
    }

    /// For the other ranks: a file, and where the log ends in it.
    pub(crate) fn offer(&self) -> (&Fd, usize) {
        self.0.own.offer()
    }

    pub(in crate::group) fn add_peer(&self, peer: usize, view: LogView) {
        _ = self.0.peers[peer].set(view);
    }

    /// The rank's kernels write to this mapping, from that offset.
    pub(crate) fn for_gpu(&self) -> (Arc<Mapping>, u64) {
        self.page().head.is_on_gpu.store(1, Relaxed);
        (self.0.own.mapping.clone(), std::mem::offset_of!(LogPage, gpu) as u64)
    }

    /// The rank's waits stay as they are, for the errors that follow.
    pub(crate) fn end(&self) {
        self.0.end();
    }

    /// The collective with that number has begun on the CPU, or has been launched.
    #[inline]
    pub(crate) fn begin_collective(&self, number: u64, call: Call, bytes: usize) {
        let page = self.page();
        Entry::of(&page.collectives, number).write(number, Act::collective(call), now());
        page.cpu.bytes.store(page.cpu.bytes.load(Relaxed).wrapping_add(bytes as u64), Relaxed);
        page.cpu.begun.store(number, Release);
    }

    #[inline]
    pub(crate) fn finish_collective(&self, number: u64) {
        Entry::of(&self.page().collectives, number).finished.store(now(), Relaxed);
        self.note_finished(number);
    }

    /// Those up to that number have run.
    #[inline]
    pub(crate) fn note_finished(&self, number: u64) {
        self.page().cpu.finished.store(number, Relaxed);
    }

    /// Logs any other call, whose end nobody will see.
    #[inline]
    pub fn note(&self, act: Act) {
        if !self.0.is_inherited() {
            self.0.add_other(act, now());
        }
    }

    /// Logs one that lasts until the result is finished or dropped.
    #[inline]
    pub fn begin(&self, act: Act) -> Open {
        let entry = (!self.0.is_inherited()).then(|| (Arc::clone(&self.0), self.0.add_other(act, now())));
        Open { act, entry: ParentOnly::new(entry) }
    }

    /// This thread waits for those ranks until the result is dropped. A collective is the one that has begun last.
    pub(crate) fn wait(&self, act: Act, peers: Ranks) -> Waiting {
        Waiting::new(&self.0, act, peers, now())
    }

    /// From now on the long waits of that end count as waits for `peer`.
    pub(crate) fn watch_ring(&self, peer: usize, end: &Shared) {
        lock(&self.0.rings).push(RingWait::new(peer, end));
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.retire();
    }
}

impl State {
    #[inline]
    pub fn page(&self) -> &LogPage {
        self.own.page()
    }

    /// `None` for a rank that has not joined, or has used its page again.
    pub fn page_of(&self, rank: usize) -> Option<&LogPage> {
        let page = if rank == self.rank { self.page() } else { self.peers.get(rank)?.get()?.page() };
        (peek(&page.head.group) == self.group).then_some(page)
    }

    pub fn end(&self) {
        _ = self.page().head.ended.compare_exchange(0, now(), Relaxed, Relaxed);
    }

    #[inline]
    fn add_other(&self, act: Act, came: u64) -> u64 {
        let page = self.page();
        let number = page.cpu.others.fetch_add(1, Relaxed).wrapping_add(1);
        page.cpu.other_bytes.fetch_add(act.bytes(), Relaxed);
        Entry::of(&page.others, number).write(number, act, came);
        number
    }

    #[inline]
    fn finish_other(&self, number: u64) {
        let entry = Entry::of(&self.page().others, number);
        if entry.number.load(Relaxed) == number && entry.finished.load(Relaxed) == 0 {
            entry.finished.store(now(), Relaxed);
        }
    }
}

/// An entry of a call that is under way.
pub struct Open {
    act: Act,
    /// With its number. A forked child has no log.
    entry: ParentOnly<Option<(Arc<State>, u64)>>,
}

impl Open {
    #[inline]
    fn entry(&self) -> Option<&(Arc<State>, u64)> {
        self.entry.as_ref().filter(|_| !self.entry.is_inherited())
    }

    #[inline]
    pub fn finish(&self) {
        self.entry().inspect(|(state, number)| state.finish_other(*number));
    }

    pub fn wait_for_other_machines(&self) -> Option<Waiting> {
        self.entry().map(|(state, _)| Waiting::new(state, self.act, Ranks::default(), now()))
    }
}

impl Drop for Open {
    #[inline]
    fn drop(&mut self) {
        self.finish();
    }
}

/// A wait that observers can see. Its time is put down to the ranks that it is for.
pub struct Waiting {
    state: ParentOnly<Arc<State>>,
    /// `None` if all were taken.
    note: Option<usize>,
    act: Act,
    peers: Ranks,
    since: u64,
    /// When `peers` last changed.
    changed: u64,
    adds_entry: bool,
}

impl Waiting {
    pub(super) fn new(state: &Arc<State>, act: Act, peers: Ranks, since: u64) -> Self {
        let (page, take) =
            (state.page(), |note: &WaitNote| note.is_taken.compare_exchange(0, 1, Acquire, Relaxed).is_ok());
        let note = page.waits.iter().position(take);
        if let Some(note) = note.map(|at| &page.waits[at]) {
            write_words(&note.act, &act.to_words());
            note.peers.store(peers.0.into(), Relaxed);
            note.number.store(page.cpu.begun.load(Relaxed), Relaxed);
            note.since.store(since, Release);
        }
        let (state, adds_entry) = (ParentOnly::new(state.clone()), act.sort == Sort::Meeting);
        Self { state, note, act, peers, since, changed: since, adds_entry }
    }

    /// For a call that has no entry of its own to show how long it took.
    pub(super) fn adding_an_entry(mut self) -> Self {
        self.adds_entry = true;
        self
    }

    /// The ranks that it still waits for.
    pub(crate) fn narrow_to(&mut self, peers: Ranks) {
        if peers != self.peers {
            self.charge(now());
            self.peers = peers;
            self.note.inspect(|&at| self.state.page().waits[at].peers.store(peers.0.into(), Relaxed));
        }
    }

    fn charge(&mut self, until: u64) {
        let (state, from) = (&**self.state, std::mem::replace(&mut self.changed, until));
        // Ranks start at different times, which says nothing of which is slow.
        if self.act.is(Call::meeting(Topic::Join)) {
            return;
        }
        let number = state.page().cpu.begun.load(Relaxed);
        // A collective sleeps until the first of its peers comes, and does not see the others do so.
        let came_of = |peer: usize| {
            let entry = Entry::of(&state.page_of(peer)?.collectives, number);
            let is_unseen = self.act.is_collective() && Some(peer) != self.peers.iter().next();
            (is_unseen && peek(&entry.number) == number).then(|| entry.came.load(Relaxed))
        };
        let add = |total: &AtomicU64, end: u64| _ = total.fetch_add(end.min(until).saturating_sub(from), Relaxed);
        self.peers.iter().for_each(|peer| add(&state.page().cpu.waited_for[peer], came_of(peer).unwrap_or(until)));
        add(&state.page().cpu.waited, until);
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if self.state.is_inherited() {
            return;
        }
        self.charge(now());
        let page = self.state.page();
        if self.adds_entry && self.changed.saturating_sub(self.since) >= WORTH_AN_ENTRY {
            self.state.finish_other(self.state.add_other(self.act, self.since));
        }
        if let (Some(at), 0) = (self.note, page.head.ended.load(Relaxed)) {
            page.waits[at].since.store(0, Relaxed);
            page.waits[at].is_taken.store(0, Release);
        }
    }
}
