//! The logs as one timeline, in the Trace Event format that Perfetto opens.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::{Value, json};

use super::open_waits;
use crate::cli::Outcome;
use crate::group::log::{Group, Logged, Rank, now};

/// Each process has tracks of its own, by name. Events go straight to the file, since a job's would fill gigabytes.
struct Timeline {
    file: BufWriter<File>,
    is_empty: bool,
    tracks: u64,
}

/// A label, a start and an end, and the arguments.
type Slice = (String, u64, u64, Value);

fn micros(nanos: u64) -> f64 {
    nanos as f64 / 1e3
}

impl Timeline {
    fn create(path: &Path) -> io::Result<Self> {
        let mut file = BufWriter::new(File::create(path)?);
        file.write_all(br#"{"traceEvents":["#)?;
        Ok(Self { file, is_empty: true, tracks: 0 })
    }

    fn finish(mut self) -> io::Result<()> {
        self.file.write_all(b"]}")?;
        self.file.flush()
    }

    fn add(&mut self, event: Value) -> io::Result<()> {
        if !std::mem::take(&mut self.is_empty) {
            self.file.write_all(b",")?;
        }
        Ok(serde_json::to_writer(&mut self.file, &event)?)
    }

    /// Slices that overlap would be drawn wrongly on one track, so they get further ones.
    fn add_track(&mut self, pid: u64, name: &str, slices: impl IntoIterator<Item = Slice>) -> io::Result<()> {
        let (mut slices, mut rows) = (Vec::from_iter(slices), Vec::<(u64, u64)>::new());
        slices.sort_by_key(|&(_, start, ..)| start);
        for (label, start, end, args) in slices {
            let row = rows.iter().position(|&(_, free_from)| free_from <= start).unwrap_or(rows.len());
            if row == rows.len() {
                self.tracks += 1;
                self.add(
                    json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": self.tracks, "args": {"name": name}}),
                )?;
                rows.push((self.tracks, 0));
            }
            let (track, length) = (rows[row].0, micros(end.saturating_sub(start)));
            rows[row].1 = end;
            self.add(json!({"ph": "X", "name": label, "pid": pid, "tid": track, "ts": micros(start), "dur": length, "args": args}))?;
        }
        Ok(())
    }

    fn add_rank(&mut self, group: &Group, rank: &Rank) -> io::Result<()> {
        let slices = |calls: Vec<Logged>, key: &'static str| {
            calls.into_iter().map(move |call| {
                let args = call.number.map_or(json!({}), |number| json!({key: number}));
                (call.act.to_string(), call.came, call.finished.unwrap_or(call.came), args)
            })
        };
        let (pid, [collectives, others, on_gpu]) = (rank.process.pid, rank.history());
        let name = |part: &str| format!("{}, rank {}: {part}", group.title(), rank.log.rank);
        match group.is_on_gpu {
            true => self.add_track(pid, &name("launches"), slices(collectives, "launch"))?,
            false => self.add_track(pid, &name("collectives"), slices(collectives, "call"))?,
        }
        self.add_track(pid, &name("GPU"), slices(on_gpu, "call"))?;
        self.add_track(pid, &name("other calls"), slices(others, "call"))?;
        let waits = open_waits(group, rank).map(|(wait, late)| {
            let label = format!("waits for {} in {wait}", group.describe_all(late));
            (label, now().saturating_sub(wait.waited.as_nanos() as u64), now(), json!({}))
        });
        self.add_track(pid, &name("now"), waits)
    }
}

pub(in crate::cli) fn write<'a>(groups: impl Iterator<Item = &'a Group>, path: &Path) -> Outcome {
    let write = || {
        let (mut timeline, mut named) = (Timeline::create(path)?, BTreeSet::new());
        for (group, rank) in groups.flat_map(|group| group.seen().map(move |rank| (group, rank))) {
            let pid = rank.process.pid;
            if named.insert(pid) {
                let name = format!("rank {}", group.global_ranks[rank.log.rank]);
                timeline.add(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}))?;
            }
            timeline.add_rank(group, rank)?;
        }
        timeline.finish()
    };
    write().map_err(|error| format!("cannot write {path:?}: {error}").into())
}
