//! What `ls`, `inspect` and `top` show of groups.

pub(super) mod top;
pub(super) mod trace;

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::complain;
use crate::group::log::{Diagnosis, Group, Rank, Ranks, STUCK_AFTER, Survey, Wait, chosen_folder, span};

/// The user's groups. With `WARPRING_DIR` it has only those of processes that have the same.
pub(super) fn survey() -> Survey {
    let (mut survey, folder) = (Survey::take(), chosen_folder());
    survey.groups.retain(|group| folder.is_none_or(|folder| folder == group.folder));
    survey.troubles.iter().for_each(complain);
    survey
}

pub(super) fn is_called(group: &Group, name: &str) -> bool {
    group.name == name || group.description == name
}

fn memory(group: &Group) -> &'static str {
    if group.is_on_gpu { "gpu" } else { "host" }
}

pub(super) fn headline(group: &Group) -> String {
    let pids = (0..group.ranks.len()).map(|rank| group.process_of(rank).map_or("?".into(), |it| it.pid.to_string()));
    let (size, place) = (group.ranks.len(), if group.is_on_gpu { "GPUs" } else { "the CPU" });
    let plural = if size == 1 { "" } else { "s" };
    format!("{}: {size} rank{plural} on {place}; pid{plural} {}", group.title(), Vec::from_iter(pids).join(" "))
}

/// It has the keys of a ring's row too.
pub(super) fn summary(group: &Group) -> Value {
    json!({
        "name": group.name, "kind": "group", "pid": group.process_of(0).map(|first| first.pid),
        "responsive": group.seen().all(|rank| !rank.process.is_stopped), "memory": memory(group),
        "gpu": null, "handles": null, "slots": null, "slot_bytes": null,
        "description": description(group), "size": group.ranks.len(),
    })
}

fn description(group: &Group) -> Option<&str> {
    Some(&*group.description).filter(|text| !text.is_empty())
}

/// A rank that has ended keeps the notes of its last waits, which are left out here.
fn open_waits<'a>(group: &'a Group, rank: &'a Rank) -> impl Iterator<Item = (&'a Wait, Ranks)> {
    group.waits_of(rank).filter(|_| rank.log.ended.is_none())
}

/// Follows the long waits in the groups that are shown through all `groups`.
fn diagnose(groups: &[Group], is_shown: impl Fn(&Group) -> bool) -> Diagnosis<'_> {
    Diagnosis::of(groups, |rank| rank.log.ended.is_none(), |it| is_shown(it.group) && it.wait.waited >= STUCK_AFTER)
}

/// The time that `waiter` has spent on `late` so far.
fn waited_for(group: &Group, waiter: &Rank, late: usize) -> Duration {
    let open = open_waits(group, waiter).find(|(_, those)| those.has(late)).map(|(wait, _)| wait.waited);
    waiter.log.waited_for[late] + open.unwrap_or_default()
}

fn kept_waiting(group: &Group, late: usize) -> Duration {
    group.seen().map(|waiter| waited_for(group, waiter, late)).sum()
}

fn state(group: &Group, place: usize) -> &'static str {
    match group.rank(place) {
        None => "unseen",
        Some(rank) if rank.process.is_stopped => "stopped",
        Some(rank) if rank.log.ended.is_some() => "ended",
        Some(rank) if open_waits(group, rank).next().is_some() => "waiting",
        Some(_) => "running",
    }
}

fn rank_details(group: &Group, place: usize) -> Value {
    let rank = group.rank(place);
    let wait = rank.and_then(|rank| open_waits(group, rank).next());
    let late = Ranks::from_iter(rank.iter().flat_map(|rank| open_waits(group, rank)).flat_map(|(_, late)| late.iter()));
    let call = wait.map(|(wait, _)| wait.act).or_else(|| Some(rank?.last_collective()?.act));
    // Each rank takes part in every collective, so what one has reached the others have come close to.
    let least = group.seen().map(|other| other.log.reached.saturating_sub(1)).max().filter(|_| group.is_on_gpu);
    let count = |own: fn(&Rank) -> u64| rank.map(|rank| own(rank).max(least.unwrap_or(0)));
    json!({
        "rank": place, "global_rank": group.global_ranks[place], "pid": group.process_of(place).map(|it| it.pid),
        "state": state(group, place), "begun": count(|it| it.log.begun), "finished": count(|it| it.log.finished),
        "call": call.map(|act| act.to_string()), "waiting_s": wait.map_or(0.0, |(wait, _)| wait.waited.as_secs_f64()),
        "waiting_for": Vec::from_iter(late.iter().filter_map(|peer| Some(group.process_of(peer)?.pid))),
        "kept_waiting_s": kept_waiting(group, place).as_secs_f64(),
    })
}

fn details(group: &Group) -> Value {
    let ranks = Vec::from_iter((0..group.ranks.len()).map(|rank| rank_details(group, rank)));
    json!({"name": group.name, "description": description(group), "memory": memory(group), "ranks": ranks})
}

/// The cells are lined up on their right, but for the last of each row.
fn table(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &Vec<String>| {
        let cell = |(column, text)| format!("  {text:>0$}", if column + 1 < row.len() { width(column) } else { 0 });
        String::from_iter(row.iter().enumerate().map(cell)).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

fn rank_lines(group: &Group) -> Vec<String> {
    let row = |place: usize| {
        let details = rank_details(group, place);
        let cell = |key: &str| details[key].as_u64().map_or("?".into(), |number| number.to_string());
        let doing = match group.rank(place).and_then(|rank| open_waits(group, rank).next()) {
            Some((wait, late)) => format!("{} for {} in {wait}", span(wait.waited), group.describe_all(late)),
            None => String::new(),
        };
        let (kept, state) = (format!("{:.3} s", kept_waiting(group, place).as_secs_f64()), state(group, place));
        vec![place.to_string(), cell("pid"), cell("begun"), cell("finished"), kept, state.into(), doing]
    };
    let header = ["rank", "pid", "begun", "finished", "kept waiting", "state", "has waited"].map(String::from);
    table(&Vec::from_iter([header.into()].into_iter().chain((0..group.ranks.len()).map(row))))
}

/// The process that has the most `seconds` over all groups, in words.
fn slowest(groups: &[Group], seconds: impl Fn(&Group, usize) -> f64) -> Option<String> {
    let mut totals = BTreeMap::<_, (f64, u64)>::new();
    for (group, rank) in groups.iter().flat_map(|group| group.seen().map(move |rank| (group, rank))) {
        let place = rank.log.rank;
        totals.entry(rank.process.pid).or_insert((0.0, group.global_ranks[place])).0 += seconds(group, place);
    }
    let (pid, (most, rank)) = totals.into_iter().max_by(|(_, one), (_, other)| one.0.total_cmp(&other.0))?;
    (most >= 0.001).then(|| format!(", and rank {rank} (pid {pid}) has kept the others waiting most"))
}

/// One sentence. If nothing is stuck, it goes by the `seconds` for which each rank has kept the others waiting.
fn verdict(groups: &[Group], diagnosis: &Diagnosis, seconds: impl Fn(&Group, usize) -> f64) -> String {
    let mut sentence = diagnosis.sentences().join("; and ");
    if sentence.is_empty() {
        let stopped = groups.iter().flat_map(Group::seen).find(|rank| rank.process.is_stopped);
        sentence = match stopped {
            _ if groups.is_empty() => "there are no groups".into(),
            Some(rank) => format!("no rank is in a long wait, but pid {} is stopped", rank.process.pid),
            None => format!("no rank is in a long wait{}", slowest(groups, seconds).unwrap_or_default()),
        };
    }
    sentence[..1].make_ascii_uppercase();
    sentence + "."
}

/// The JSON and the text for the groups that are `shown`. Their waits are followed through all `groups`.
pub(super) fn report(groups: &[Group], is_shown: impl Fn(&Group) -> bool) -> (Value, Vec<String>) {
    let diagnosis = diagnose(groups, &is_shown);
    let shown = Vec::from_iter(groups.iter().filter(|group| is_shown(group)));
    let verdict =
        verdict(
            groups,
            &diagnosis,
            |group, rank| if is_shown(group) { kept_waiting(group, rank).as_secs_f64() } else { 0.0 },
        );
    let is_in_use = |group: &Group| {
        shown.len() == 1 || group.seen().any(|rank| rank.log.calls > 0 || open_waits(group, rank).next().is_some())
    };
    let lines = |group: &&Group| match is_in_use(group) {
        true => [vec![headline(group)], rank_lines(group), vec![String::new()]].concat(),
        false => vec![format!("{}; no calls yet", headline(group)), String::new()],
    };
    let all = Vec::from_iter(shown.iter().map(|group| details(group)));
    let value = json!({"groups": all, "culprits": diagnosis.culprits(), "verdict": verdict});
    (value, shown.iter().flat_map(lines).chain([verdict]).collect())
}
