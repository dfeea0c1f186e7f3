//! The logs of all of a user's processes, put together as groups. It only reads, and asks no process for anything.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::Ranks;
use super::file::{FILE_NAME, LogView, PAGE_STRIDE};
use super::reading::{Logged, Reading, Wait};
use super::writer::State;
use crate::error::Title;
use crate::group::MOST_RANKS;
use crate::group::plan::{Call, Topic};

#[derive(Default)]
pub(crate) struct Survey {
    /// By name.
    pub groups: Vec<Group>,
    /// A sentence for each log that could not be read.
    pub troubles: Vec<String>,
}

pub(crate) struct Group {
    pub number: u64,
    pub name: String,
    pub description: String,
    pub folder: u64,
    pub is_on_gpu: bool,
    pub global_ranks: Vec<u64>,
    /// `None` for one whose log is not to be found.
    pub ranks: Vec<Option<Rank>>,
    /// Of those ranks, where another group shows them.
    expected: [Option<Process>; MOST_RANKS],
}

pub(crate) struct Rank {
    pub process: Process,
    pub log: Reading,
    view: Option<LogView>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Process {
    pub pid: u64,
    /// By a signal or a debugger.
    pub is_stopped: bool,
}

impl Survey {
    pub fn take() -> Self {
        let (mut survey, mut groups) = (Self::default(), BTreeMap::new());
        let user = nix::unistd::geteuid().as_raw();
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
            if entry.metadata().is_ok_and(|found| found.uid() == user) {
                survey.read_process(pid, &entry.path(), &mut groups);
            }
        }
        let known =
            HashMap::<_, _>::from_iter(groups.values().flat_map(Group::seen).map(|it| (it.log.own_pid, it.process)));
        for group in groups.values_mut() {
            let pids = group.seen().next().map(|rank| rank.log.pids).unwrap_or_default();
            group.expected = pids.map(|pid| known.get(&pid).copied());
        }
        survey.groups = groups.into_values().collect();
        survey.groups.sort_by(|one, other| (&one.name, one.is_on_gpu).cmp(&(&other.name, other.is_on_gpu)));
        survey
    }

    /// It has all of that rank's group, even the logs of ranks that have exited or are in another container.
    pub(super) fn around(own: &State) -> Self {
        let mut survey = Self::take();
        let mut groups = BTreeMap::from_iter(survey.groups.drain(..).map(|group| (group.number, group)));
        for log in (0..own.peers.len()).filter_map(|rank| Reading::of(own.page_of(rank)?).ok()?) {
            add(&mut groups, Rank { process: Process { pid: log.own_pid, is_stopped: false }, log, view: None });
        }
        Self { groups: groups.into_values().collect(), ..survey }
    }

    fn read_process(&mut self, pid: u64, folder: &Path, groups: &mut BTreeMap<u64, Group>) {
        let wanted = format!("/memfd:{}", FILE_NAME.to_string_lossy());
        let is_log = |path: &_| fs::read_link(path).is_ok_and(|target| target.to_string_lossy().starts_with(&wanted));
        let paths = fs::read_dir(folder.join("fd")).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut seen = HashSet::new();
        for file in paths.filter(is_log).filter_map(|path| File::open(path).ok()) {
            let (Ok(found), Ok(status)) = (file.metadata(), fs::read_to_string(folder.join("status"))) else {
                continue;
            };
            let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default().trim();
            let own_pid = field("NSpid:").split_whitespace().last().and_then(|pid| pid.parse().ok()).unwrap_or(pid);
            let process = Process { pid, is_stopped: field("State:").starts_with(['T', 't']) };
            let pages = if seen.insert(found.ino()) { found.len() as usize / PAGE_STRIDE } else { 0 };
            let read = |page| {
                let view = LogView::of(&file, (page + 1) * PAGE_STRIDE).map_err(|error| error.to_string())?;
                let view = view.ok_or("it is not sealed")?;
                Ok::<_, String>(Reading::of(view.page())?.map(|log| Rank { process, log, view: Some(view) }))
            };
            let mut trouble = None;
            for rank in (0..pages).filter_map(|page| read(page).map_err(|why| trouble = Some(why)).ok()?) {
                // A process has its peers' files for a moment as it joins, and its parent's until it has been started.
                if rank.log.own_pid == own_pid && !rank.log.is_dropped {
                    add(groups, rank);
                }
            }
            self.troubles.extend(trouble.map(|why| format!("pid {pid} has a log that cannot be read: {why}")));
        }
    }
}

/// The first log of each rank stands.
fn add(groups: &mut BTreeMap<u64, Group>, rank: Rank) {
    let log = &rank.log;
    let group = groups.entry(log.group).or_insert_with(|| Group {
        number: log.group,
        name: log.name.clone(),
        description: String::new(),
        folder: log.folder,
        is_on_gpu: false,
        global_ranks: log.global_ranks.clone(),
        ranks: log.global_ranks.iter().map(|_| None).collect(),
        expected: Default::default(),
    });
    group.is_on_gpu |= log.is_on_gpu;
    if group.description.is_empty() {
        group.description = log.description.clone();
    }
    if let Some(place @ None) = group.ranks.get_mut(log.rank) {
        *place = Some(rank);
    }
}

impl Rank {
    pub fn history(&self) -> [Vec<Logged>; 3] {
        self.view.as_ref().map(|view| view.page().history()).unwrap_or_default()
    }

    /// When it came to its collectives up to that number: to all of them by the GPU's clock, or to the eager ones by ours.
    pub(super) fn times_of_collectives(&self, on_gpu: bool, up_to: u64) -> Vec<u64> {
        let calls = self.view.iter().flat_map(|view| view.page().collectives_on(on_gpu, up_to, usize::MAX));
        calls.map(|call| call.came).collect()
    }

    pub fn last_collective(&self) -> Option<Logged> {
        self.view.as_ref()?.page().last_collectives(self.log.reached, 1).pop()
    }
}

impl Group {
    pub fn title(&self) -> String {
        Title::of_group(&self.description).of(&self.name)
    }

    pub fn rank(&self, rank: usize) -> Option<&Rank> {
        self.ranks.get(rank)?.as_ref()
    }

    pub fn process_of(&self, rank: usize) -> Option<Process> {
        self.rank(rank).map(|rank| rank.process).or(*self.expected.get(rank)?)
    }

    pub fn seen(&self) -> impl Iterator<Item = &Rank> + Clone {
        self.ranks.iter().flatten()
    }

    /// A rank's waits that are not over, the longest first, with the ranks that each is for.
    pub fn waits_of<'a>(&'a self, rank: &'a Rank) -> impl Iterator<Item = (&'a Wait, Ranks)> {
        let waits = rank.log.waits.iter().map(|wait| (wait, self.late_for(wait)));
        waits.filter(|(wait, late)| !late.is_empty() || wait.act.is_remote())
    }

    /// Whom that wait is still for. A rank that sleeps, is parked or is stopped does not keep its own note up to date.
    fn late_for(&self, wait: &Wait) -> Ranks {
        let those = |is_meant: &dyn Fn(Option<&Rank>) -> bool| {
            Ranks::from_iter(wait.peers.iter().filter(|&peer| peer < self.ranks.len() && is_meant(self.rank(peer))))
        };
        let absent = match wait.number {
            Some(number) => those(&|peer| peer.is_none_or(|peer| peer.log.reached < number)),
            None if wait.act.is(Call::meeting(Topic::Join)) => those(&|peer| peer.is_none()),
            None => Ranks::default(),
        };
        let is_past = |peer: &Rank| {
            wait.number
                .is_some_and(|number| peer.log.reached > number || !self.is_on_gpu && peer.log.finished == number)
        };
        if absent.is_empty() { those(&|peer| !peer.is_some_and(is_past)) } else { absent }
    }
}
