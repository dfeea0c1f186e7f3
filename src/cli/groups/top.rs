//! `top`: what each rank has done since the last look.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{description, diagnose, headline, memory, open_waits, state, survey, table, verdict, waited_for};
use crate::cli::{Outcome, values};
use crate::group::log::{Group, Rank};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Seconds between two tables
    #[arg(long, default_value = "1", value_parser = values::seconds, value_name = "SECONDS")]
    interval: Duration,
    /// End after this many
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Print a line of JSON for each
    #[arg(long)]
    json: bool,
}

/// A group now, and at the last look if it was there.
struct Change<'a> {
    group: &'a Group,
    before: Option<&'a Group>,
    seconds: f64,
}

struct Rates {
    calls: f64,
    bytes: f64,
    /// These are shares of the time.
    waiting: f64,
    waited_for: f64,
    /// The rank for which it has waited longest.
    mostly_for: Option<usize>,
}

impl Change<'_> {
    fn rate(&self, place: usize, total: impl Fn(&Group, &Rank) -> f64) -> f64 {
        let of = |group: &Group| group.rank(place).map(|rank| total(group, rank));
        (of(self.group).unwrap_or(0.0) - self.before.and_then(of).unwrap_or(0.0)).max(0.0) / self.seconds
    }

    fn rates(&self, place: usize) -> Rates {
        let ranks = 0..self.group.ranks.len();
        let share =
            |waiter, late| self.rate(waiter, |group, rank| waited_for(group, rank, late).as_secs_f64()).min(1.0);
        let waited = |group: &Group, rank: &Rank| {
            (rank.log.waited + open_waits(group, rank).next().map(|(wait, _)| wait.waited).unwrap_or_default())
                .as_secs_f64()
        };
        let awaited = ranks.clone().filter(|&late| share(place, late) > 0.0);
        Rates {
            calls: self.rate(place, |_, rank| rank.log.calls as f64),
            bytes: self.rate(place, |_, rank| rank.log.bytes as f64),
            waiting: self.rate(place, waited).min(1.0),
            waited_for: ranks.clone().map(|waiter| share(waiter, place)).sum::<f64>() / (ranks.len() - 1).max(1) as f64,
            mostly_for: awaited.max_by(|&one, &other| share(place, one).total_cmp(&share(place, other))),
        }
    }

    fn is_idle(&self) -> bool {
        (0..self.group.ranks.len()).map(|rank| self.rates(rank)).all(|rates| rates.calls + rates.waiting == 0.0)
    }

    fn to_json(&self) -> Value {
        let (group, pid_of) = (self.group, |rank| self.group.process_of(rank).map(|it| it.pid));
        let row = |rank: usize| {
            let rates = self.rates(rank);
            json!({
                "rank": rank, "pid": pid_of(rank), "state": state(group, rank), "calls_per_s": rates.calls,
                "bytes_per_s": rates.bytes, "waiting_share": rates.waiting, "waited_for_share": rates.waited_for,
                "waits_most_for": rates.mostly_for.and_then(pid_of),
            })
        };
        let ranks = Vec::from_iter((0..group.ranks.len()).map(row));
        json!({"name": group.name, "description": description(group), "memory": memory(group), "ranks": ranks})
    }

    fn lines(&self) -> Vec<String> {
        let row = |rank: usize| {
            let (rates, percent) = (self.rates(rank), |share: f64| format!("{:.0}%", 100.0 * share));
            vec![
                rank.to_string(),
                self.group.process_of(rank).map_or("?".into(), |it| it.pid.to_string()),
                state(self.group, rank).into(),
                format!("{:.0}", rates.calls),
                format!("{:.1}", rates.bytes / 1e6),
                percent(rates.waited_for),
                percent(rates.waiting),
                rates.mostly_for.map(|late| self.group.describe(late)).unwrap_or_default(),
            ]
        };
        let header =
            ["rank", "pid", "state", "calls/s", "MB/s", "waited for", "waiting", "mostly for"].map(String::from);
        let rows = Vec::from_iter([header.into()].into_iter().chain((0..self.group.ranks.len()).map(row)));
        [vec![headline(self.group)], table(&rows), vec![String::new()]].concat()
    }
}

pub(in crate::cli) fn run(arguments: &Arguments) -> Outcome {
    if arguments.interval < Duration::from_millis(100) {
        return Err("--interval must be at least 0.1, since the logs of GPUs are timed no more often".into());
    }
    let (mut before, mut looked) = (survey().groups, Instant::now());
    for _ in 0..arguments.count.unwrap_or(u64::MAX) {
        std::thread::sleep(arguments.interval);
        let groups = survey().groups;
        let seconds = std::mem::replace(&mut looked, Instant::now()).elapsed().as_secs_f64();
        let earlier = |group: &Group| before.iter().find(|it| it.number == group.number);
        let changes = Vec::from_iter(groups.iter().map(|group| Change { group, before: earlier(group), seconds }));
        let diagnosis = diagnose(&groups, |_| true);
        let text = if arguments.json {
            json!({"groups": Vec::from_iter(changes.iter().map(Change::to_json)), "culprits": diagnosis.culprits()})
                .to_string()
        } else {
            let (idle, busy): (Vec<_>, Vec<_>) = changes.iter().partition(|change| change.is_idle());
            let kept_waiting = |group: &Group, rank| {
                Change { group, before: earlier(group), seconds }.rates(rank).waited_for
                    * (group.ranks.len() - 1) as f64
            };
            let idle = (!idle.is_empty()).then(|| format!("Idle groups: {}.", idle.len()));
            let lines = busy.iter().flat_map(|change| change.lines()).chain(idle).chain([verdict(
                &groups,
                &diagnosis,
                kept_waiting,
            )]);
            let start = if std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
            format!("{start}{}\n", Vec::from_iter(lines).join("\n"))
        };
        match writeln!(std::io::stdout(), "{text}") {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => break,
            written => written?,
        }
        before = groups;
    }
    Ok(())
}
