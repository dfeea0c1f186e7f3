//! `ls` and `inspect`.

use serde_json::Value;

use super::observe::{Sighting, look, names};
use super::{Format, Outcome, complain};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The ring's name, or a path if it has a `/`
    name: String,
    #[command(flatten)]
    format: Format,
}

pub(super) fn list(format: &Format) -> Outcome {
    let look_or_warn = |name: String| look(&name, false).inspect_err(|error| complain(error)).ok().flatten();
    let live: Vec<_> = names()?.into_iter().filter_map(look_or_warn).collect();
    format.print(&live.iter().map(Sighting::summary).collect(), || live.iter().map(headline).collect())
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let sighting = look(&arguments.name, true)?.ok_or_else(|| format!("no live ring is named `{}`", arguments.name))?;
    let details = sighting.details();
    arguments.format.print(&details, || {
        let mut lines = vec![headline(&sighting)];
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
