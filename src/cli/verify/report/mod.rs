//! What `verify` found, as text to paste and as JSON.

use serde_json::{Value, json};

use super::groups::{CheckedCall, CheckedGroup};
use super::rings::{Path, Rings};
use crate::cli::bench::thousandths;
use crate::cli::doctor::gpu_line;
use crate::cli::values::show_size;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(super) struct Report {
    pub cuda: Option<String>,
    /// Why there is no GPU.
    pub no_gpu: Option<String>,
    /// As `doctor` describes them.
    pub devices: Vec<Value>,
    /// Its version, or why it cannot be loaded.
    pub nccl: Result<String, String>,
    pub rings: Rings,
    pub groups: Vec<CheckedGroup>,
}

impl Report {
    /// Nothing that NCCL does counts against it.
    pub fn verdict(&self, allow_host_only: bool) -> Result<(), String> {
        let share = |what, failed: Vec<bool>| {
            let count = failed.iter().filter(|&&failed| failed).count();
            (count > 0).then(|| format!("{count} of {} {what} failed", failed.len()))
        };
        let calls = self.groups.iter().flat_map(|group| &group.calls);
        let failures = [
            share("paths", self.rings.paths.iter().map(|(_, error)| error.is_some()).collect()),
            self.rings.error.clone(),
            share("collective calls", calls.map(|call| call.us.is_err()).collect()),
            share("groups", self.groups.iter().map(|group| group.error.is_some()).collect()),
            (self.no_gpu.as_ref().filter(|_| !allow_host_only))
                .map(|why| format!("{why}; only host memory was checked, which --allow-host-only accepts")),
        ];
        let failures: Vec<_> = failures.into_iter().flatten().collect();
        if failures.is_empty() { Ok(()) } else { Err(failures.join("; ")) }
    }

    pub fn to_json(&self, ok: bool) -> Value {
        let gpu = |ordinal: usize| (!self.devices.is_empty()).then_some(ordinal);
        let paths = self.rings.paths.iter().map(|(path, error)| {
            json!({
                "memory": path.memory(), "producer": path.producer.name(), "consumer": path.consumer.name(),
                "from_gpu": gpu(path.from), "to_gpu": gpu(path.to), "ok": error.is_none(), "error": error,
            })
        });
        let groups = self.groups.iter().map(|group| {
            let (wait, reason) = group.path.clone().unzip();
            json!({
                "gpus": group.gpus, "wait": wait, "reason": reason, "tuning": group.tuning, "error": group.error,
                "nccl_error": group.nccl_error.as_ref().or(self.nccl.as_ref().err()),
                "calls": group.calls.iter().map(call_json).collect::<Value>(),
            })
        });
        json!({
            "ok": ok, "gpus": self.devices.len(), "paths": paths.collect::<Value>(), "version": VERSION,
            "cuda": self.cuda, "devices": self.devices, "nccl": self.nccl.as_ref().ok(), "groups": groups.collect::<Value>(),
        })
    }

    pub fn to_lines(&self, verdict: &Result<(), String>) -> Vec<String> {
        let result = verdict.as_ref().map_or_else(|why| format!("FAILED: {why}"), |()| "ok".into());
        let sections = [self.heading(), self.ring_lines()].into_iter().chain(self.groups.iter().map(group_lines));
        let tuned = self.groups.iter().filter(|group| !group.tuning.is_empty());
        let sections =
            sections.chain(tuned.map(|group| [&[format!("Tuning, {}", members(group))], &group.tuning[..]].concat()));
        sections.chain([vec![format!("result:    {result}")]]).collect::<Vec<_>>().join(&String::new())
    }

    fn heading(&self) -> Vec<String> {
        let driver = self.cuda.iter().map(|version| format!("CUDA {version}")).chain(self.no_gpu.clone());
        let nccl = match &self.nccl {
            Ok(version) if self.devices.is_empty() => format!("{version}, not timed without a GPU"),
            Ok(version) => version.clone(),
            Err(why) => format!("not timed: {why}"),
        };
        let mut lines =
            vec![format!("warpring:  {VERSION}"), format!("driver:    {}", driver.collect::<Vec<_>>().join(", "))];
        lines.extend(self.devices.iter().map(gpu_line));
        lines.push(format!("NCCL:      {nccl}"));
        lines.extend(self.groups.iter().map(|group| {
            let path = group.path.as_ref().map(|(wait, reason)| format!("; they {wait} ({reason})"));
            format!("group:     {}{}", members(group), path.unwrap_or_default())
        }));
        lines
    }

    /// Several GPUs have hundreds of paths, so those that passed are only counted.
    fn ring_lines(&self) -> Vec<String> {
        let (paths, is_summary) = (&self.rings.paths, self.devices.len() > 1);
        let mut lines = vec!["Rings".to_owned()];
        if is_summary {
            let mut memories: Vec<_> = paths.iter().map(|(path, _)| path.memory()).collect();
            memories.sort_unstable();
            memories.dedup();
            lines.extend(memories.into_iter().map(|memory| {
                let all = paths.iter().filter(|(path, _)| path.memory() == memory);
                let passed = all.clone().filter(|(_, error)| error.is_none()).count();
                format!("{memory:<8} {passed} of {} paths ok", all.count())
            }));
        }
        let listed = paths.iter().filter(|(_, error)| !is_summary || error.is_some());
        lines.extend(listed.map(|(path, error)| self.path_line(path, error.as_deref())));
        lines
    }

    fn path_line(&self, path: &Path, error: Option<&str>) -> String {
        let place = if self.devices.is_empty() { String::new() } else { format!("GPU {} to {}", path.from, path.to) };
        let verdict = error.map_or("ok".into(), |error| format!("FAILED: {error}"));
        format!("{:<8} {:<11} to {:<11} {place}  {verdict}", path.memory(), path.producer.name(), path.consumer.name())
    }
}

fn call_json(call: &CheckedCall) -> Value {
    json!({
        "case": call.case.name(), "bytes": call.bytes, "ok": call.us.is_ok(), "error": call.us.as_ref().err(),
        "us": call.us.as_ref().ok().copied().map(thousandths), "nccl_us": call.nccl_us.map(thousandths),
    })
}

fn members(group: &CheckedGroup) -> String {
    let place = match group.gpus[..] {
        [first, .., last] if first == last => format!("on GPU {first}"),
        [first, .., last] => format!("on GPUs {first} to {last}"),
        _ => "in host memory".into(),
    };
    format!("{} ranks {place}", group.ranks())
}

fn group_lines(group: &CheckedGroup) -> Vec<String> {
    let has_nccl = group.calls.iter().any(|call| call.nccl_us.is_some());
    let row = |case: &str, size: &str, [us, nccl_us, ratio]: [&str; 3], verdict: &str| {
        let beside = if has_nccl { format!("{nccl_us:>12}{ratio:>15}") } else { String::new() };
        format!("{case:<20}{size:>10}{us:>13}{beside}  {verdict}").trim_end().to_owned()
    };
    let mut lines = vec![format!("Collectives, {}", members(group))];
    if !group.calls.is_empty() {
        lines.push(row("call", "size", ["warpring µs", "NCCL µs", "NCCL/warpring"], ""));
    }
    lines.extend(group.calls.iter().map(|call| {
        let us = call.us.as_ref().ok().copied();
        let ratio = call.nccl_us.zip(us).map(|(nccl_us, us)| nccl_us / us);
        let figures =
            [us, call.nccl_us, ratio].map(|figure| figure.map_or("-".into(), |figure| format!("{figure:.2}")));
        let verdict = call.us.as_ref().map_or_else(|error| format!("FAILED: {error}"), |_| "ok".into());
        row(&call.case.name(), &show_size(call.bytes), figures.each_ref().map(String::as_str), &verdict)
    }));
    lines.extend(group.error.iter().map(|error| format!("FAILED: {error}")));
    lines.extend(group.nccl_error.iter().map(|error| format!("NCCL stopped: {error}")));
    lines
}

#[cfg(test)]
mod tests;
