//! What one rank's log says at a moment. Another process wrote it, so nothing in it is trusted.

use std::array::from_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::page::{Entry, GpuCall, LOGGED, LogPage, MAGIC, WaitNote, now, peek};
use super::{Act, Ranks};
use crate::group::MOST_RANKS;
use crate::group::plan::Call;
use crate::layout::read_words;

pub(crate) struct Reading {
    pub group: u64,
    pub name: String,
    pub description: String,
    pub folder: u64,
    /// As the process itself counts them.
    pub own_pid: u64,
    pub rank: usize,
    /// One for each rank.
    pub global_ranks: Vec<u64>,
    /// Zero where it is not known.
    pub pids: [u64; MOST_RANKS],
    pub is_on_gpu: bool,
    /// When it left the group or failed.
    pub ended: Option<u64>,
    pub is_dropped: bool,
    /// The collectives that it has come to: on the CPU, or else on its GPU as far as that has told.
    pub reached: u64,
    /// With those that are queued on its GPU.
    pub begun: u64,
    pub finished: u64,
    /// The eager ones.
    pub launched: u64,
    /// These four count all kinds of call.
    pub calls: u64,
    pub bytes: u64,
    pub waited: Duration,
    pub waited_for: [Duration; MOST_RANKS],
    /// The longest first.
    pub waits: Vec<Wait>,
}

#[derive(Clone, Copy)]
pub(crate) struct Wait {
    pub act: Act,
    /// Of a collective.
    pub number: Option<u64>,
    /// The low half of its number among the eager ones, if it is an eager collective on a GPU.
    pub ticket: Option<u32>,
    pub peers: Ranks,
    pub waited: Duration,
}

/// One entry.
#[derive(Clone, Copy)]
pub(crate) struct Logged {
    pub act: Act,
    /// Of a collective.
    pub number: Option<u64>,
    pub came: u64,
    /// On a GPU, it is later than `came` by the longest wait.
    pub finished: Option<u64>,
    /// As in a `Wait`.
    pub ticket: Option<u32>,
}

pub(super) fn late_on_gpu(page: &LogPage) -> Ranks {
    let is_late = |&peer: &usize| page.gpu.late[peer].load(Relaxed) != 0 && peer as u64 != page.head.rank.load(Relaxed);
    (0..MOST_RANKS).filter(is_late).collect()
}

impl Reading {
    /// `None` for a page that is not in use. The error says what is wrong with it.
    pub(super) fn of(page: &LogPage) -> Result<Option<Self>, String> {
        let (head, cpu, gpu) = (&page.head, &page.cpu, &page.gpu);
        match peek(&head.magic) {
            0 => return Ok(None),
            MAGIC => {}
            other if other >> 32 == MAGIC >> 32 => {
                return Err(format!("it has layout v{}, and this build reads v{}", other as u32, MAGIC as u32));
            }
            _ => return Err("something has overwritten it".into()),
        }
        let [rank, size] = [&head.rank, &head.size].map(|word| word.load(Relaxed) as usize);
        if rank >= size || size > MOST_RANKS {
            return Err(format!("it says that it is of rank {rank} among {size}"));
        }
        let (is_on_gpu, waits) = (head.is_on_gpu.load(Relaxed) != 0, waits_of(page, size));
        let [launched, ran, eager] = [&cpu.begun, &gpu.count, &gpu.ticket].map(peek);
        let replayed = ran.saturating_sub(eager);
        let is_stuck = !late_on_gpu(page).is_empty() || gpu.has_failed.load(Relaxed) != 0;
        let sum = |words: &[&_]| words.iter().map(|word| peek(word)).fold(0, u64::saturating_add);
        let begun = launched.max(eager).saturating_add(replayed);
        Ok(Some(Self {
            group: head.group.load(Relaxed),
            name: head.name.get(),
            description: head.description.get(),
            folder: head.folder.load(Relaxed),
            own_pid: head.pid.load(Relaxed),
            rank,
            global_ranks: head.global_ranks[..size].iter().map(peek).collect(),
            pids: head.pids.each_ref().map(peek),
            is_on_gpu,
            ended: Some(head.ended.load(Relaxed)).filter(|&at| at != 0),
            is_dropped: head.is_dropped.load(Relaxed) != 0,
            reached: if is_on_gpu { ran } else { launched },
            begun,
            finished: match is_stuck {
                true => ran.saturating_sub(1),
                false => ran.max(peek(&cpu.finished).saturating_add(replayed)),
            },
            launched,
            calls: begun.saturating_add(peek(&cpu.others)),
            // The GPU counts replays too, but lags.
            bytes: peek(&cpu.bytes).max(peek(&gpu.bytes)).saturating_add(peek(&cpu.other_bytes)),
            waited: Duration::from_nanos(sum(&[&cpu.waited, &gpu.waited, &gpu.waited_last])),
            waited_for: from_fn(|peer| Duration::from_nanos(sum(&[&cpu.waited_for[peer], &gpu.waited_for[peer]]))),
            waits,
        }))
    }

    /// When its longest wait began.
    pub(super) fn waiting_since(page: &LogPage) -> Option<u64> {
        let on_gpu = (!late_on_gpu(page).is_empty()).then(|| page.sampled.gpu_since.load(Relaxed));
        page.waits.iter().map(|note| note.since.load(Relaxed)).filter(|&since| since != 0).chain(on_gpu).min()
    }
}

fn waits_of(page: &LogPage, size: usize) -> Vec<Wait> {
    let (rank, since) =
        (page.head.rank.load(Relaxed) as usize, |at: u64| Duration::from_nanos(now().saturating_sub(at)));
    let known = |peers: Ranks| peers.iter().filter(|&peer| peer < size && peer != rank).collect();
    let of_note = |note: &WaitNote| {
        let at = Some(peek(&note.since)).filter(|&at| at != 0)?;
        let (act, peers) = (Act::from_words(read_words(&note.act))?, known(Ranks(peek(&note.peers) as u8)));
        let number = act.is_collective().then(|| peek(&note.number));
        (peek(&note.since) == at).then(|| Wait { act, number, ticket: None, peers, waited: since(at) })
    };
    let on_gpu = || {
        let peers = Some(known(late_on_gpu(page))).filter(|peers: &Ranks| !peers.is_empty())?;
        let Logged { act, number, ticket, .. } = gpu_call(page, peek(&page.gpu.count))?;
        Some(Wait { act, number, ticket, peers, waited: since(peek(&page.sampled.gpu_since)) })
    };
    let mut waits = Vec::from_iter(page.waits.iter().filter_map(of_note).chain(on_gpu()));
    waits.sort_by_key(|wait| std::cmp::Reverse(wait.waited));
    waits
}

/// Its times are the GPU's.
fn gpu_call(page: &LogPage, number: u64) -> Option<Logged> {
    let GpuCall { numbers, call, came, waited } = &page.gpu.calls[number.checked_sub(1)? as usize % LOGGED];
    let (numbers, act) = (peek(numbers), Act::collective(Call(peek(call))));
    let ticket = Some(numbers as u32).filter(|&ticket| ticket != 0);
    let (came, waited) =
        (peek(came), peek(if number == peek(&page.gpu.count) { &page.gpu.waited_last } else { waited }));
    let logged = Logged { act, number: Some(number), came, finished: Some(came.wrapping_add(waited)), ticket };
    ((numbers >> 32) as u32 == number as u32).then_some(logged)
}

fn cpu_call(entries: &[Entry], number: u64) -> Option<Logged> {
    let entry = Entry::of(entries, number);
    let act = Act::from_words(read_words(&entry.act)).filter(|_| peek(&entry.number) == number)?;
    let (came, finished) = (peek(&entry.came), Some(peek(&entry.finished)).filter(|&at| at != 0));
    Some(Logged { act, number: act.is_collective().then_some(number), came, finished, ticket: None })
}

/// The numbers of the last `most` of `count`, oldest first.
fn last(count: u64, most: usize) -> impl Iterator<Item = u64> {
    (count.saturating_sub(most as u64)..count).map(|index| index + 1)
}

impl LogPage {
    /// The last that it has come to, up to that number. Their times may be the GPU's.
    pub fn last_collectives(&self, up_to: u64, most: usize) -> Vec<Logged> {
        self.collectives_on(self.head.is_on_gpu.load(Relaxed) != 0, up_to, most)
    }

    pub fn collectives_on(&self, gpu: bool, up_to: u64, most: usize) -> Vec<Logged> {
        let find = |number| if gpu { gpu_call(self, number) } else { cpu_call(&self.collectives, number) };
        last(up_to, most.min(LOGGED)).filter_map(find).collect()
    }

    /// Its collectives on the CPU, its other calls, and its collectives on the GPU. All have our clock's times.
    pub fn history(&self) -> [Vec<Logged>; 3] {
        let others =
            last(peek(&self.cpu.others), self.others.len()).filter_map(|number| cpu_call(&self.others, number));
        let launches = self.collectives_on(false, peek(&self.cpu.begun), LOGGED);
        let mut on_gpu = self.collectives_on(true, peek(&self.gpu.count), LOGGED);
        let at_most = match peek(&self.sampled.gpu_clock) {
            0 => now().wrapping_sub(peek(&self.gpu.came)),
            sampled => sampled,
        };
        // A call starts after its launch, and at once if the GPU is idle. That is often the closer bound.
        let slack_of = |call: &Logged| {
            let launch = Entry::of(&self.collectives, call.ticket?.into());
            let slack = call.came.wrapping_add(at_most).wrapping_sub(peek(&launch.came)) as i64;
            (Some(peek(&launch.number) as u32) == call.ticket).then_some(slack.max(0) as u64)
        };
        let offset = at_most.wrapping_sub(on_gpu.iter().filter_map(slack_of).min().unwrap_or(0));
        for call in &mut on_gpu {
            (call.came, call.finished) =
                (call.came.wrapping_add(offset), call.finished.map(|at| at.wrapping_add(offset)));
        }
        [launches, others.collect(), on_gpu]
    }
}
