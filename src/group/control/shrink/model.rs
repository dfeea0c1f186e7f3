//! Visits every state that three ranks can reach with the shipped `Ballot`. At each step a rank may also die, time out,
//! or fail to build the group, and a death may be noticed late. One word has one order, so no weaker memory is needed.

use std::collections::HashSet;

use super::ballot::{Ballot, Mask};

const SIZE: usize = 3;
const ALL: Mask = (1 << SIZE) - 1;
const MOST_ROUNDS: u16 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Step {
    Arriving,
    /// In that round, on its way to that meeting or waiting there.
    Meeting(u16, u8),
    Returned(Mask),
    Dropped,
    /// It has let go of the old group after an error.
    Withdrawn,
    Dead,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct State {
    ballot: Ballot,
    steps: [Step; SIZE],
    /// What each rank returned, even if it has died since.
    returned: [Mask; SIZE],
}

struct Model {
    named: [Mask; SIZE],
    void: fn(Ballot, u16) -> Ballot,
}

impl State {
    fn those(&self, step: Step) -> Mask {
        (0..SIZE).filter(|&rank| self.steps[rank] == step).map(|rank| 1 << rank).sum()
    }

    fn with(mut self, rank: usize, ballot: Ballot, step: Step) -> Self {
        (self.ballot, self.steps[rank]) = (ballot, step);
        if let Step::Returned(members) = step {
            self.returned[rank] = members;
        }
        self
    }
}

impl Model {
    /// What a rank does when nothing goes wrong for it, if it has seen that those are `gone`.
    fn advance(&self, state: State, rank: usize, gone: Mask) -> State {
        let own = 1 << rank;
        match state.steps[rank] {
            Step::Arriving => match state.ballot.arrive(own, self.named[rank], ALL, gone) {
                now if now.dropped & own != 0 => state.with(rank, now, Step::Dropped),
                now if now.members != 0 => state.with(rank, now, Step::Meeting(now.round, 0)),
                now => state.with(rank, now, Step::Arriving),
            },
            Step::Meeting(round, meeting) => match state.ballot.meet(own, round, meeting, gone) {
                now if now.round != round => state.with(rank, now, Step::Arriving),
                now if now.is_final() => state.with(rank, now, Step::Returned(now.members)),
                now => state.with(rank, now, Step::Meeting(round, now.meetings)),
            },
            _ => state,
        }
    }

    fn mishaps(&self, state: State, rank: usize) -> Vec<State> {
        let (own, ballot) = (1 << rank, state.ballot);
        let withdraw =
            |now: Ballot| state.with(rank, Ballot { withdrawn: now.withdrawn | own, ..now }, Step::Withdrawn);
        let mut next = vec![state.with(rank, ballot, Step::Dead)];
        match state.steps[rank] {
            Step::Arriving if ballot.depart(own).members == 0 => {
                next.extend([state.with(rank, ballot.depart(own), Step::Arriving), withdraw(ballot.depart(own))]);
            }
            Step::Meeting(round, _) if ballot.round < MOST_ROUNDS => match (self.void)(ballot, round) {
                now if now.is_final() && now.round == round => {
                    next.push(state.with(rank, now, Step::Returned(now.members)))
                }
                now => next.extend([state.with(rank, now, Step::Arriving), withdraw(now)]),
            },
            _ => {}
        }
        next
    }

    fn check(&self, state: State) {
        let named = self.named.iter().fold(0, |all, named| all | named);
        for (rank, &members) in state.returned.iter().enumerate().filter(|(_, members)| **members != 0) {
            assert!(state.returned.iter().all(|&other| other == 0 || other == members), "they disagree: {state:?}");
            assert!(members >> rank & 1 != 0 && members & self.named[rank] == 0, "{state:?}");
            let may_be_out = named | state.those(Step::Dead) | state.those(Step::Withdrawn);
            assert_eq!(ALL & !members & !may_be_out, 0, "a rank that was only slow is left out: {state:?}");
            assert_eq!(members & state.those(Step::Dropped), 0, "{state:?}");
            let is_member_at = |other: usize| members >> other & 1 != 0 && state.steps[other] == Step::Arriving;
            assert!(!(0..SIZE).any(is_member_at), "they disagree: a member starts again: {state:?}");
        }
        let end = (0..20 * SIZE).fold(state, |state, turn| self.advance(state, turn % SIZE, state.those(Step::Dead)));
        assert!(!end.steps.iter().any(|step| matches!(step, Step::Arriving | Step::Meeting(..))), "stuck: {state:?}");
    }

    /// Gives the number of states.
    fn explore(&self) -> usize {
        let start = State { ballot: Ballot::default(), steps: [Step::Arriving; SIZE], returned: [0; SIZE] };
        let (mut seen, mut open) = (HashSet::from([start]), vec![start]);
        while let Some(state) = open.pop() {
            self.check(state);
            for rank in 0..SIZE {
                let noticed = (0..=ALL).filter(|gone| gone & !state.those(Step::Dead) == 0);
                let next = noticed.map(|gone| self.advance(state, rank, gone)).chain(self.mishaps(state, rank));
                open.extend(next.filter(|&next| seen.insert(next)));
            }
        }
        seen.len()
    }
}

#[test]
fn all_who_return_agree_and_nobody_is_stuck() {
    // Nobody is named, one is, and two name each other.
    for named in [[0, 0, 0], [0b100, 0, 0], [0b010, 0b001, 0]] {
        assert!(Model { named, void: Ballot::void }.explore() > 1000);
    }
}

#[test]
#[should_panic = "they disagree"]
fn voiding_a_round_that_is_final_is_caught() {
    Model { named: [0; SIZE], void: |ballot, round| Ballot { meetings: 0, ..ballot }.void(round) }.explore();
}
