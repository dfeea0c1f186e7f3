//! The one word on which a group's survivors agree. Every change is one compare-and-swap, so a rank may die anywhere.
//!
//! In a *round* the ranks arrive, and one of them fixes the members once nobody else can come. The members then meet
//! twice: when they have the new group's page, and when they have built the group. The second meeting is final. Until
//! then any member can void the round, and they all arrive again.

use bytemuck::{Pod, Zeroable};

/// A bit for each rank of the old group.
pub(crate) type Mask = u8;

const MEETINGS: u8 = 2;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Ballot {
    /// Named by a caller. These two last through all rounds.
    pub dropped: Mask,
    /// They have let go of the group.
    pub withdrawn: Mask,
    pub arrived: Mask,
    /// Empty until they are fixed.
    pub members: Mask,
    /// Those at the meeting in hand.
    pub met: Mask,
    pub meetings: u8,
    pub round: u16,
}

impl Ballot {
    pub fn is_final(self) -> bool {
        self.meetings == MEETINGS
    }

    /// Those that the round still waits for, of `all`. The `gone` have hung up.
    pub fn awaited(self, all: Mask, gone: Mask) -> Mask {
        all & !(self.arrived | self.dropped | self.withdrawn | gone)
    }

    /// A rank that has been dropped has no say.
    pub fn arrive(mut self, own: Mask, named: Mask, all: Mask, gone: Mask) -> Self {
        if self.members == 0 && self.dropped & own == 0 {
            (self.arrived, self.dropped) = (self.arrived | own, self.dropped | named);
            if self.awaited(all, gone) == 0 {
                self.members = self.arrived & !(self.dropped | self.withdrawn | gone);
            }
        }
        self
    }

    /// Takes an arrival back, unless the members are fixed.
    pub fn depart(self, own: Mask) -> Self {
        if self.members == 0 { Self { arrived: self.arrived & !own, ..self } } else { self }
    }

    /// Comes to that meeting of `round`, and voids the round if a member never can.
    pub fn meet(self, own: Mask, round: u16, meeting: u8, gone: Mask) -> Self {
        let met = self.met | own;
        match self {
            _ if (self.round, self.meetings) != (round, meeting) => self,
            _ if met == self.members => Self { met: 0, meetings: meeting + 1, ..self },
            _ if self.members & !met & (self.withdrawn | gone) != 0 => self.void(round),
            _ => Self { met, ..self },
        }
    }

    pub fn void(self, round: u16) -> Self {
        if self.round != round || self.is_final() {
            return self;
        }
        Self { dropped: self.dropped, withdrawn: self.withdrawn, round: round.wrapping_add(1), ..Self::default() }
    }
}
