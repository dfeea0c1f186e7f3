//! What a rank does, as its log has it.

use std::fmt;

use crate::DType;
use crate::group::MOST_RANKS;
use crate::group::plan::{Call, Kind, Op};

/// Some of a group's ranks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Ranks(pub u8);

impl Ranks {
    pub fn has(self, rank: usize) -> bool {
        rank < MOST_RANKS && self.0 >> rank & 1 == 1
    }

    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        (0..MOST_RANKS).filter(move |&rank| self.has(rank))
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl FromIterator<usize> for Ranks {
    fn from_iter<T: IntoIterator<Item = usize>>(ranks: T) -> Self {
        Self(ranks.into_iter().fold(0, |all, rank| all | 1 << rank))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Sort {
    /// It has a number among the group's collectives.
    Collective,
    /// The ranks' CPUs meet apart from those.
    Meeting,
    /// Another library carries it between machines, as with the two remote transfers.
    RemoteCollective,
    Send,
    Recv,
    RemoteSend,
    RemoteRecv,
}

const SORTS: [Sort; 7] = {
    use Sort::*;
    [Collective, Meeting, RemoteCollective, Send, Recv, RemoteSend, RemoteRecv]
};
const ANY_PEER: u32 = u32::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Act {
    pub(super) sort: Sort,
    /// A `Call`, or a transfer's bytes. Those are zero if nobody knows.
    word: u64,
    /// Of a transfer. A remote one has its global rank.
    peer: u32,
    tag: i64,
}

impl Act {
    pub(crate) fn collective(call: Call) -> Self {
        Self { sort: Sort::Collective, word: call.0, peer: 0, tag: 0 }
    }

    pub(crate) fn meeting(call: Call) -> Self {
        Self { sort: Sort::Meeting, ..Self::collective(call) }
    }

    /// `None` is any rank.
    pub fn transfer(is_send: bool, peer: Option<usize>, tag: i64, bytes: usize) -> Self {
        let sort = if is_send { Sort::Send } else { Sort::Recv };
        Self { sort, word: bytes as u64, peer: peer.map_or(ANY_PEER, |peer| peer as u32), tag }
    }

    pub fn remote_transfer(is_send: bool, global_rank: usize, tag: i64, bytes: usize) -> Self {
        let sort = if is_send { Sort::RemoteSend } else { Sort::RemoteRecv };
        Self { sort, ..Self::transfer(is_send, Some(global_rank), tag, bytes) }
    }

    pub fn remote_collective(kind: Kind, bytes: usize) -> Self {
        Self {
            sort: Sort::RemoteCollective,
            tag: bytes as i64,
            ..Self::collective(Call::new(kind, Op::Sum, DType::U8, 0, 0))
        }
    }

    pub(crate) fn is_collective(self) -> bool {
        self.sort == Sort::Collective
    }

    pub(crate) fn is_remote(self) -> bool {
        matches!(self.sort, Sort::RemoteCollective | Sort::RemoteSend | Sort::RemoteRecv)
    }

    pub(super) fn is_transfer(self) -> bool {
        matches!(self.sort, Sort::Send | Sort::Recv)
    }

    pub(super) fn is(self, call: Call) -> bool {
        self.sort == Sort::Meeting && self.word == call.0
    }

    /// Of any but a collective.
    pub(super) fn bytes(self) -> u64 {
        match self.sort {
            Sort::Collective | Sort::Meeting => 0,
            Sort::RemoteCollective => self.tag as u64,
            _ => self.word,
        }
    }

    #[inline]
    pub(super) fn to_words(self) -> [u64; 3] {
        [(self.sort as u64) << 32 | u64::from(self.peer), self.word, self.tag as u64]
    }

    pub(super) fn from_words([head, word, tag]: [u64; 3]) -> Option<Self> {
        Some(Self { sort: *SORTS.get((head >> 32) as usize)?, word, peer: head as u32, tag: tag as i64 })
    }
}

impl fmt::Display for Act {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = if self.bytes() > 0 { format!(" of {} bytes", self.bytes()) } else { String::new() };
        let (verb, direction) = match self.sort {
            Sort::Collective | Sort::Meeting => return Call(self.word).fmt(f),
            Sort::RemoteCollective => {
                return write!(f, "{}{size} between machines", Call(self.word).kind().map_or("a call", Kind::name));
            }
            Sort::Send | Sort::RemoteSend => ("send", "to"),
            Sort::Recv | Sort::RemoteRecv => ("recv", "from"),
        };
        match self.peer {
            ANY_PEER => write!(f, "{verb}{size} {direction} any rank"),
            peer if self.is_remote() => write!(f, "{verb}{size} {direction} global rank {peer}"),
            peer => write!(f, "{verb}{size} {direction} rank {peer}"),
        }?;
        if self.tag == 0 { Ok(()) } else { write!(f, " with tag {}", self.tag) }
    }
}
