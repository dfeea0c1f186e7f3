//! `doctor`: what this machine offers, which path rings would take, and what would be faster.

use nix::sys::resource::{Resource, getrlimit};
use serde_json::{Value, json};

use super::values::gpu_count;
use super::{Format, Outcome, mps};
use crate::rendezvous::Name;
use crate::spec::uuid_text;
use crate::{Gpu, limits, os};

/// The facts that the path and the advice depend on.
struct Machine {
    gpus: usize,
    all_linked: bool,
    under_mps: bool,
    has_watchdog: bool,
    cores: usize,
    descriptors: u64,
}

pub(super) fn run(format: &Format) -> Outcome {
    let (gpus, problem) = match gpu_count().and_then(|count| (0..count).map(Gpu::new).collect()) {
        Ok(gpus) => (gpus, None),
        Err(error) => (Vec::<Gpu>::new(), Some(error.to_string())),
    };
    let machine = Machine {
        gpus: gpus.len(),
        all_linked: gpus.iter().all(|gpu| links(gpu, &gpus).len() + 1 == gpus.len()),
        under_mps: gpus.iter().any(Gpu::is_under_mps),
        has_watchdog: gpus.iter().any(Gpu::has_watchdog),
        cores: std::thread::available_parallelism()?.get(),
        descriptors: getrlimit(Resource::RLIMIT_NOFILE)?.0,
    };
    let has_control = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .any(|dir| dir.join(mps::CONTROL).is_file());
    let directory = Name::directory();
    let report = json!({
        "driver": { "cuda": cuda_version(), "problem": problem },
        "gpus": describe(&gpus),
        "mps": { "active": machine.under_mps, "installed": has_control },
        "directory": { "path": directory.as_ref().ok().map(|path| path.to_string_lossy()), "problem": directory.as_ref().err().map(ToString::to_string) },
        "limits": {
            "cores": machine.cores, "descriptors": machine.descriptors, "free_host_bytes": os::headroom().map(|(bytes, _)| bytes),
            "slots": limits::SLOTS.most, "slot_bytes": limits::SLOT_BYTES.most, "ring_bytes": limits::RING_BYTES.most,
            "name_bytes": limits::NAME_BYTES.most, "dimensions": limits::DIMS.most, "consumers": limits::CONSUMERS.most,
            "clients": limits::CLIENTS.most,
        },
        "path": machine.path(),
        "advice": machine.advice(),
    });
    format.print(&report, || lines(&report))
}

/// The newest release that the driver supports, if there is a driver.
pub(super) fn cuda_version() -> Option<String> {
    crate::cuda::driver_version().ok().map(|(major, minor)| format!("{major}.{minor}"))
}

fn links(gpu: &Gpu, gpus: &[Gpu]) -> Vec<usize> {
    gpus.iter().filter(|other| *other != gpu && gpu.can_access(other)).map(Gpu::ordinal).collect()
}

pub(super) fn describe(gpus: &[Gpu]) -> Vec<Value> {
    let describe_one = |gpu: &Gpu| {
        json!({
            "ordinal": gpu.ordinal(), "name": gpu.name(), "uuid": uuid_text(&gpu.uuid()), "vmm": gpu.has_vmm(),
            "peer_access": links(gpu, gpus), "watchdog": gpu.has_watchdog(),
        })
    };
    gpus.iter().map(describe_one).collect()
}

/// One of `describe`'s values as text.
pub(super) fn gpu_line(gpu: &Value) -> String {
    let handles = if gpu["vmm"] == true { "VMM and IPC" } else { "only IPC" };
    let (label, name, uuid) = (format!("GPU {}:", gpu["ordinal"]), plain(&gpu["name"]), plain(&gpu["uuid"]));
    let watchdog = if gpu["watchdog"] == true { ", a display's watchdog" } else { "" };
    format!("{label:<11}{name}, {uuid}, {handles} handles, peer access to {}{watchdog}", gpu["peer_access"])
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

impl Machine {
    fn path(&self) -> &'static str {
        match self {
            Self { gpus: 0, .. } => "host rings between CPU threads",
            Self { has_watchdog: true, .. } => "GPU rings; stream ends and groups park on a GPU that has a watchdog",
            Self { gpus: 1, under_mps: true, .. } => {
                "GPU rings; stream ends spin, since MPS runs both processes together"
            }
            Self { gpus: 1, .. } => "GPU rings; stream ends park, since two processes take turns on the one GPU",
            Self { all_linked: true, .. } => "GPU rings with peer access; stream ends on different GPUs spin",
            _ => "GPU rings between GPUs with peer access, and host rings between the others",
        }
    }

    fn advice(&self) -> Vec<&'static str> {
        let advice = [
            (self.gpus == 0, "GPU rings need an NVIDIA GPU (sm_70 or later) and a driver for CUDA 12.4 or later."),
            (
                self.gpus > 0 && !self.under_mps,
                "Processes that share a GPU exchange small messages far faster under MPS; compare `warpring bench` with `warpring bench --mps`.",
            ),
            (
                self.has_watchdog,
                "A display's watchdog ends any kernel that waits for seconds, such as a kernel end's. Streams and groups park there, which is slower. Move the display to another GPU, or set `Option \"Interactive\" \"0\"` in xorg.conf.",
            ),
            (self.gpus > 1, "Between two GPUs, create the ring on the consumer's."),
            (!self.all_linked, "Some GPUs have no peer access; `nvidia-smi topo -p2p r` shows which."),
            (self.cores < 2, "With one core, every CPU round trip costs two context switches."),
            (
                self.descriptors < 16384,
                "A listener uses 3 descriptors for each client; raise `ulimit -n` for many clients.",
            ),
        ];
        advice.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect()
    }
}

fn lines(report: &Value) -> Vec<String> {
    let or_problem = |section: &Value, fine: String| section["problem"].as_str().map_or(fine, String::from);
    let each = |key: &str| report[key].as_array().into_iter().flatten();
    let mut lines = vec![format!(
        "driver:    {}",
        or_problem(&report["driver"], format!("CUDA {}", plain(&report["driver"]["cuda"])))
    )];
    lines.extend(each("gpus").map(gpu_line));
    let mps = match (report["mps"]["active"] == true, report["mps"]["installed"] == true) {
        (true, _) => "active",
        (false, true) => "installed, not active",
        (false, false) => "not installed",
    };
    lines.push(format!("MPS:       {mps}"));
    lines.push(format!("names in:  {}", or_problem(&report["directory"], plain(&report["directory"]["path"]))));
    let limits = report["limits"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, value)| format!("{} {value}", name.replace('_', " ")));
    lines.push(format!("limits:    {}", limits.collect::<Vec<_>>().join(", ")));
    lines.push(format!("path:      {}", plain(&report["path"])));
    lines.extend(each("advice").map(|advice| format!("advice:    {}", plain(advice))));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mps_is_advised_only_where_it_is_missing() {
        let machine = |gpus, under_mps| Machine {
            gpus,
            all_linked: true,
            under_mps,
            has_watchdog: false,
            cores: 8,
            descriptors: 1 << 20,
        };
        assert!(machine(1, false).path().contains("park") && machine(1, false).advice()[0].contains("MPS"));
        assert!(machine(1, true).path().contains("spin") && machine(1, true).advice().is_empty());
        assert!(Machine { all_linked: false, ..machine(2, true) }.path().contains("host rings"));
        let on_a_desktop = Machine { has_watchdog: true, ..machine(1, true) };
        assert!(on_a_desktop.path().contains("park") && on_a_desktop.advice()[0].contains("watchdog"));
    }
}
