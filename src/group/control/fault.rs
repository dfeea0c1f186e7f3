//! Why a group ended, as ranks record it for each other.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::Member;
use super::page::FaultRecord;
use crate::Error;
use crate::group::log::{Log, Ranks, listed};
use crate::group::plan::Call;
use crate::layout::Status;

/// Kernels store a `Status`, so those kinds have its codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub(crate) enum FaultKind {
    /// The culprit left, and the witness still needed it.
    Left = Status::Closed as u64,
    Died = Status::PeerDied as u64,
    TimedOut = Status::TimedOut as u64,
    /// The witness was interrupted or dropped while it waited.
    Abandoned = Status::Aborted as u64,
    Mismatch = Status::Mismatch as u64,
    Corrupt = Status::Corrupt as u64,
    BehindFailure = Status::BehindFailure as u64,
    /// These two come from a verdict on a call that spans machines.
    FailedElsewhere,
    DiffersElsewhere,
    /// A row of the culprit picks one. What was found is the number of experts, above that row's index.
    NoSuchExpert,
    /// At the culprit's experts. What was found is the rows that come, above those that fit.
    NoRoom,
    /// The witness gave up for a reason outside the collectives.
    GaveUp = 32,
    JoinTimedOut,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fault {
    pub kind: FaultKind,
    /// The rank that was waited for.
    pub culprit: usize,
    /// The rank that waited.
    pub witness: usize,
    pub expected: Call,
    pub found: Call,
    pub timeout: Duration,
}

impl Fault {
    pub fn new(kind: FaultKind, culprit: usize, witness: usize) -> Self {
        Self { kind, culprit, witness, expected: Call::default(), found: Call::default(), timeout: Duration::ZERO }
    }

    /// Whether it says only that the culprit is gone, which may have an earlier cause.
    pub fn is_departure(&self) -> bool {
        matches!(self.kind, FaultKind::Left | FaultKind::Died)
    }

    /// The record of `owner`, in a group of `size`. Both ranks of the result are in that group.
    pub fn read(record: &FaultRecord, owner: usize, size: usize) -> Option<Self> {
        use FaultKind::*;
        let code = Some(record.kind.load(Acquire)).filter(|&code| code != 0)?;
        let kinds = [Left, Died, TimedOut, Abandoned, Mismatch, GaveUp, JoinTimedOut];
        let kinds = kinds.into_iter().chain([BehindFailure, FailedElsewhere, DiffersElsewhere, NoSuchExpert, NoRoom]);
        let (culprit, witness) = (record.culprit.load(Relaxed) as usize, record.witness.load(Relaxed) as usize);
        Some(match kinds.clone().find(|&kind| kind as u64 == code) {
            Some(kind) if culprit.max(witness) < size => Self {
                expected: Call(record.expected.load(Relaxed)),
                found: Call(record.found.load(Relaxed)),
                timeout: Duration::from_nanos(record.timeout_ns.load(Relaxed)),
                ..Self::new(kind, culprit, witness)
            },
            _ => Self::new(Corrupt, owner, owner),
        })
    }

    /// `fail_group` in cuda/kernels/collective/wait.cuh stores the same fields.
    pub fn write(&self, record: &FaultRecord) {
        record.culprit.store(self.culprit as u64, Relaxed);
        record.witness.store(self.witness as u64, Relaxed);
        record.expected.store(self.expected.0, Relaxed);
        record.found.store(self.found.0, Relaxed);
        record.timeout_ns.store(self.timeout.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
        record.kind.store(self.kind as u64, Release);
    }

    /// With the `log`, a timeout names every late rank and the end of the chain, and a mismatch the calls before it.
    #[cold]
    pub fn to_error(self, member: &Member, log: Option<&Log>) -> Error {
        let (Self { expected, found, timeout, .. }, id) = (self, member.id);
        let (ring, culprit, witness) =
            (member.name.clone(), member.describe(self.culprit), member.describe(self.witness));
        let by_witness =
            |ring, peer, how| Error::PeerDied { ring, peer, how, rank: Some(self.witness), id, title: member.title() };
        let timed_out = |ring, detail| Error::TimedOut { ring, timeout, detail, id, title: member.title() };
        match self.kind {
            FaultKind::Left => {
                Error::Closed { ring, peer: culprit, rank: Some(self.culprit), id, title: member.title() }
            }
            FaultKind::Died => Error::PeerDied {
                ring,
                peer: culprit,
                how: "died",
                rank: Some(self.culprit),
                id,
                title: member.title(),
            },
            FaultKind::GaveUp => by_witness(ring, witness, "failed or gave up"),
            FaultKind::Abandoned => by_witness(ring, witness, "left during a collective"),
            FaultKind::BehindFailure => by_witness(ring, witness, "had queued this call behind one that failed"),
            FaultKind::TimedOut => {
                let overdue = log.map(|log| log.of_timeout(self.witness, timeout)).unwrap_or_default();
                let late = Ranks::from_iter(overdue.late.iter().chain([self.culprit]));
                let call = overdue.number.map_or(expected.to_string(), |number| format!("call {number}, {expected}"));
                let late = listed(late.iter().map(|rank| member.describe(rank)));
                timed_out(ring, format!("in {witness}'s {call}, waiting for {late}{}", overdue.ends))
            }
            FaultKind::JoinTimedOut => timed_out(ring, format!("waiting for {culprit} of {} to join", member.size)),
            FaultKind::Mismatch => {
                let detail = format!("{culprit} called {found}, where {witness} called {expected}");
                let detail = detail + &log.and_then(|log| self.calls_before(member, log)).unwrap_or_default();
                Error::Disagreement { group: ring, detail, id, title: member.title() }
            }
            FaultKind::FailedElsewhere => Error::PeerDied {
                ring,
                peer: "a rank on another machine".into(),
                how: "failed",
                rank: None,
                id,
                title: member.title(),
            },
            FaultKind::DiffersElsewhere => {
                let detail = "the ranks of its machines made different calls, or gave different lengths".into();
                Error::Disagreement { group: ring, detail, id, title: member.title() }
            }
            FaultKind::NoSuchExpert | FaultKind::NoRoom => {
                let (high, low) = (found.0 >> 32, found.0 as u32);
                let detail = match self.kind {
                    FaultKind::NoRoom => format!("the experts of {culprit} get {high} rows, and it has room for {low}"),
                    _ => format!(
                        "row {low} of {culprit} picks an expert that is not from 0 to {}",
                        high.saturating_sub(1)
                    ),
                };
                Error::Disagreement { group: ring, detail, id, title: member.title() }
            }
            FaultKind::Corrupt => Error::Corrupt {
                ring,
                what: format!("{culprit} recorded a failure that is unknown"),
                id,
                title: member.title(),
            },
        }
    }

    /// Of a mismatch between collectives.
    fn calls_before(&self, member: &Member, log: &Log) -> Option<String> {
        let number = log.reached_by(self.witness).filter(|_| !self.expected.is_meeting())?;
        let of_side = |rank| {
            let calls = log.last_calls_of(rank, number);
            (!calls.is_empty()).then(|| format!("\n  {}: {}", member.describe(rank), calls.join("; ")))
        };
        let sides = String::from_iter([self.culprit, self.witness].into_iter().filter_map(of_side));
        Some(format!(", as call {number}. Their last calls were:{sides}"))
    }
}
