//! A rank's place in its group.

use std::fmt;
use std::ops::{Index, IndexMut};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::error::{Id, Title};
use crate::group::log::describe_rank;
use crate::os::lock;
use crate::rendezvous::Name;
use crate::{Error, Result, limits};

#[derive(Clone)]
pub struct Member {
    pub(crate) name: String,
    /// What its user calls it. The groups that take its place, or stand beside it, share that.
    description: Arc<Mutex<String>>,
    pub(crate) id: Id,
    /// That of the group which was joined. Groups that are made from it, as for a GPU, keep it.
    pub(crate) first_id: Id,
    pub rank: usize,
    pub size: usize,
    /// Each rank's number in a larger job, for errors. It may be empty.
    global_ranks: Vec<usize>,
    /// Each rank's number in the group that this one was shrunk or split from. It is empty for a group that was joined.
    pub old_ranks: Vec<usize>,
    /// How many of that group's collectives all of these ranks had completed.
    pub last_completed: u64,
}

impl Member {
    pub fn new(name: &str, rank: usize, size: usize) -> Result<Self> {
        limits::RANKS.check(size as u64)?;
        Name::resolve(name)?;
        if rank >= size {
            return Err(Error::invalid(format!("a group of {size} has no rank {rank}")));
        }
        let (id, (global_ranks, old_ranks, last_completed)) = (Id::new(), Default::default());
        Ok(Self {
            name: name.into(),
            description: Arc::default(),
            id,
            first_id: id,
            rank,
            size,
            global_ranks,
            old_ranks,
            last_completed,
        })
    }

    /// This rank's place among those survivors, which include it.
    pub(crate) fn among(&self, old_ranks: Vec<usize>, last_completed: u64) -> Self {
        // A job whose every rank was in the group numbers its survivors anew.
        let is_whole_job = self.global_ranks.iter().copied().eq(0..self.size);
        let global_ranks = old_ranks.iter().filter_map(|&old| self.global_ranks.get(old).filter(|_| !is_whole_job));
        let (global_ranks, id) = (global_ranks.copied().collect(), Id::new());
        let (rank, size) = (old_ranks.iter().take_while(|&&old| old != self.rank).count(), old_ranks.len());
        Self { id, first_id: id, rank, size, global_ranks, old_ranks, last_completed, ..self.clone() }
    }

    /// The same for a split.
    pub(crate) fn in_part(&self, color: u32, old_ranks: Vec<usize>) -> Self {
        let global_ranks = old_ranks.iter().map(|&old| self.global_rank(old)).collect();
        Self {
            name: format!("{}#{color}", self.name),
            description: Arc::default(),
            global_ranks,
            ..self.among(old_ranks, 0)
        }
    }

    /// Errors then give both of a rank's numbers, where they differ.
    pub fn with_global_ranks(self, global_ranks: Vec<usize>) -> Self {
        Self { global_ranks, ..self }
    }

    #[inline]
    pub(crate) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.size).filter(move |&peer| peer != rank)
    }

    pub(crate) fn closed_here(&self) -> Error {
        Error::Closed {
            ring: self.name.clone(),
            peer: "this rank".into(),
            rank: Some(self.rank),
            id: Id::NONE,
            title: self.title(),
        }
    }

    pub(crate) fn timed_out(&self, timeout: Duration, detail: String) -> Error {
        Error::TimedOut { ring: self.name.clone(), timeout, detail, id: Id::NONE, title: self.title() }
    }

    pub(crate) fn description(&self) -> String {
        lock(&self.description).clone()
    }

    pub(super) fn set_description(&self, description: &str) {
        *lock(&self.description) = description.into();
    }

    pub(crate) fn title(&self) -> Title {
        Title::of_group(&lock(&self.description))
    }

    pub(crate) fn global_rank(&self, rank: usize) -> usize {
        self.global_ranks.get(rank).copied().unwrap_or(rank)
    }

    pub(crate) fn describe(&self, rank: usize) -> String {
        describe_rank(rank, self.global_rank(rank) as u64)
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rank {} of {} in group `{}`", self.rank, self.size, self.name)
    }
}

/// An inbox has a section for each rank but its owner. This is the one that `sender` fills.
pub(crate) fn section_of(sender: usize, owner: usize) -> usize {
    sender - usize::from(sender > owner)
}

/// One for each rank but this one.
#[derive(Clone)]
pub(crate) struct ByPeer<T>(pub Vec<Option<T>>);

impl<T> ByPeer<T> {
    pub fn none(member: &Member) -> Self {
        Self((0..member.size).map(|_| None).collect())
    }

    /// Calls `make` for each peer, in rank order.
    pub fn try_from_fn(member: &Member, mut make: impl FnMut(usize) -> Result<T>) -> Result<Self> {
        let entries = (0..member.size).map(|peer| (peer != member.rank).then(|| make(peer)).transpose());
        entries.collect::<Result<_>>().map(Self)
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.0.iter().enumerate().filter_map(|(peer, entry)| Some((peer, entry.as_ref()?)))
    }

    pub fn get(&self, peer: usize) -> Result<&T> {
        self.0.get(peer).and_then(Option::as_ref).ok_or_else(|| not_a_peer(peer, self.0.len()))
    }

    /// `make` must refuse a number that is no peer's.
    #[inline]
    pub fn get_or_try_insert(&mut self, peer: usize, make: impl FnOnce() -> Result<T>) -> Result<&mut T> {
        if !matches!(self.0.get(peer), Some(Some(_))) {
            let made = make()?;
            self.0[peer] = Some(made);
        }
        Ok(&mut self[peer])
    }
}

/// For a number that is known to be a peer's.
impl<T> Index<usize> for ByPeer<T> {
    type Output = T;

    #[inline]
    fn index(&self, peer: usize) -> &T {
        self.0[peer].as_ref().expect("only this rank has no entry")
    }
}

impl<T> IndexMut<usize> for ByPeer<T> {
    #[inline]
    fn index_mut(&mut self, peer: usize) -> &mut T {
        self.0[peer].as_mut().expect("only this rank has no entry")
    }
}

fn not_a_peer(peer: usize, size: usize) -> Error {
    Error::invalid(format!("{peer} is not another rank of this group of {size}"))
}
