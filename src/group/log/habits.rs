//! Which member of a cycle has broken its habit. A job's steps are alike, so one that skips a call shows a rare pattern.

use super::diagnosis::{Link, Party};
use super::page::{GPU_PAUSE, LOGGED};
use super::survey::Rank;

/// The member whose present pattern is the rarest in its own past, if one is and that is rare.
pub(super) fn odd_one_out(links: &[Link], members: &[Party]) -> Option<Party> {
    let inside = || links.iter().filter(|link| members.contains(&link.from()));
    let share_of = |member: Party| {
        let waits = inside().filter(|link| link.from() == member);
        let pairs = waits.flat_map(|own| inside().map(move |other| (own, other)));
        pairs.filter_map(|(own, other)| usualness(own, other)).min_by(f64::total_cmp)
    };
    let mut shares = Vec::from_iter(members.iter().filter_map(|&member| Some((share_of(member)?, member))));
    shares.sort_by(|one, other| one.0.total_cmp(&other.0));
    let &(least, member) = shares.first()?;
    (least < 0.5 && shares.get(1).is_none_or(|&(next, _)| least < next)).then_some(member)
}

/// A process waits in `own`, and is waited for in `other`. Between its last two calls of the first group it made some
/// number of the second's. This is how often it has made that many before.
fn usualness(own: &Link, other: &Link) -> Option<f64> {
    let (rank, _) = other.to().find(|&(_, party)| party == own.from() && other.group.number != own.group.number)?;
    let (awaited, due) = (other.group.rank(rank)?, other.wait.number?);
    let is_replayed = own.group.is_on_gpu && own.wait.ticket.is_none();
    let times = |rank: &Rank, up_to| rank.times_of_collectives(is_replayed, up_to);
    let marks = times(own.waiter, own.wait.ticket.map(u64::from).or(own.wait.number)?);
    let mut between = times(awaited, if is_replayed { awaited.log.reached } else { awaited.log.launched });
    if is_replayed {
        // Each that its GPU has not told of came soon after the one before.
        let (untold, last) =
            (due.saturating_sub(1).saturating_sub(awaited.log.reached).min(LOGGED as u64), *between.last()?);
        if marks.iter().any(|&mark| (1..=untold * GPU_PAUSE).contains(&mark.wrapping_sub(last))) {
            return None;
        }
        between.extend(std::iter::repeat_n(last, untold as usize));
    }
    share_of_last(&marks, &between)
}

fn share_of_last(marks: &[u64], between: &[u64]) -> Option<f64> {
    let before = |time: u64| between.partition_point(|&other| other < time);
    let spans = marks.windows(2).filter(|span| before(span[0]) > 0);
    let counts = Vec::from_iter(spans.map(|span| before(span[1]).saturating_sub(before(span[0]))));
    let (last, earlier) = counts.split_last().filter(|(_, earlier)| !earlier.is_empty())?;
    Some(earlier.iter().filter(|&count| count == last).count() as f64 / earlier.len() as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_lacks_a_call_is_rare_and_a_burst_that_recurs_is_not_new() {
        let (marks, whole) = ([10, 11, 20, 21, 30, 31, 40], [5, 6, 15, 16, 25, 26, 35, 36]);
        assert_eq!(share_of_last(&marks, &whole), Some(0.4));
        assert_eq!(share_of_last(&marks, &whole[..7]), Some(0.0));
        assert_eq!(share_of_last(&marks[..2], &whole), None);
    }
}
