//! `ls` and `inspect`.

use std::path::PathBuf;

use serde_json::Value;

use super::observe::{Sighting, look, names};
use super::{Format, Outcome, complain, groups};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A group's name or description, or a ring's name or path [default: all your groups]
    name: Option<String>,
    /// Also write the groups' last calls there, as a timeline for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub(super) fn list(format: &Format) -> Outcome {
    let look_or_warn = |name: String| look(&name, false).inspect_err(|error| complain(error)).ok().flatten();
    let (rings, groups) = (Vec::from_iter(names()?.into_iter().filter_map(look_or_warn)), groups::survey().groups);
    let rows = rings.iter().map(Sighting::summary).chain(groups.iter().map(groups::summary));
    format.print(&rows.collect(), || rings.iter().map(headline).chain(groups.iter().map(groups::headline)).collect())
}

pub(super) fn run(Arguments { name, trace, format }: &Arguments) -> Outcome {
    // A description need not be a name that a ring could have.
    let ring = name.as_ref().filter(|_| trace.is_none()).map(|name| look(name, true));
    if let Some(Ok(Some(ring))) = ring {
        return show_ring(&ring, format);
    }
    let survey = groups::survey();
    let is_shown = |group: &_| name.as_ref().is_none_or(|name| groups::is_called(group, name));
    if let (Some(name), false) = (name, survey.groups.iter().any(is_shown)) {
        let kinds = if ring.transpose()?.is_some() { "ring or group" } else { "group" };
        return Err(format!("no live {kinds} is named `{name}`").into());
    }
    let (value, lines) = groups::report(&survey.groups, is_shown);
    let traced =
        trace.iter().try_for_each(|path| groups::trace::write(survey.groups.iter().filter(|it| is_shown(it)), path));
    format.print(&value, || lines).and(traced)
}

fn show_ring(sighting: &Sighting, format: &Format) -> Outcome {
    let details = sighting.details();
    format.print(&details, || {
        let mut lines = vec![headline(sighting)];
        if let Some(memory) = &sighting.memory {
            lines.push(match details["filled_slots"].as_u64() {
                Some(filled) => format!("{filled} of {} slots are filled", memory.info.slots()),
                None => "the fill level is unknown, since the ring's GPU memory is out of reach".into(),
            });
        }
        lines.extend(details["peers"].as_array().into_iter().flatten().map(peer_line));
        lines
    })
}

fn headline(sighting: &Sighting) -> String {
    let what = match &sighting.memory {
        Some(memory) => memory.info.to_string(),
        None => format!("{} `{}`", if sighting.is_listener { "listener" } else { "ring" }, sighting.name),
    };
    format!(
        "{what}; created by pid {}{}",
        sighting.creator,
        if sighting.responsive { "" } else { ", which does not answer" }
    )
}

fn peer_line(peer: &Value) -> String {
    let text = |key: &str| peer[key].as_str();
    let mut facts = vec![format!("pid {}", peer["pid"]), text("state").unwrap_or_default().to_owned()];
    facts.push(text("driver").map_or("not used yet".into(), |driver| format!("{driver} end")));
    facts.extend(text("wait").map(|wait| format!("{wait}s")));
    facts.extend((peer["mps"] == true).then(|| "under MPS".into()));
    facts.extend(peer["filled_slots"].as_u64().map(|filled| format!("{filled} slots behind")));
    facts.extend(peer["held_slots"].as_u64().filter(|&held| held > 0).map(|held| format!("holds {held}")));
    if peer["waiting"] == true {
        let pids: Vec<_> =
            peer["waiting_for"].as_array().into_iter().flatten().map(|pid| format!("pid {pid}")).collect();
        facts.push(format!(
            "WAITING for {}",
            if pids.is_empty() { "a peer to come".into() } else { pids.join(" and ") }
        ));
    }
    format!("  {}: {}", text("role").unwrap_or_default(), facts.join(", "))
}
