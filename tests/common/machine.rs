//! The GPUs that a test's processes are spread over. With no setting there is one, and they all share it.
//! tests/virtual/driver.c explains the settings.

use super::setting;

pub fn gpu_count() -> usize {
    setting("WARPRING_TEST_GPUS", 1) as usize
}

pub fn links() -> String {
    std::env::var("WARPRING_TEST_LINKS").unwrap_or("all".into())
}

/// tests/virtual/driver.c lists them.
pub fn has_quirk(quirk: &str) -> bool {
    std::env::var("WARPRING_TEST_QUIRKS").is_ok_and(|quirks| quirks.split(',').any(|it| it == quirk))
}

/// Each process sees only its own GPU.
pub fn is_alone() -> bool {
    has_quirk("alone")
}

/// No process can map another's GPU memory.
pub fn shares_nothing() -> bool {
    has_quirk("no-export") || has_quirk("no-import")
}

/// This process's GPU, as the machine numbers them. A test's first process has GPU 0.
fn place() -> usize {
    setting("SCENE_PLACE", 0) as usize
}

/// This process's GPU, as it numbers them itself.
pub fn own_gpu() -> usize {
    if is_alone() { 0 } else { place() }
}

/// What puts a new process on a GPU.
pub(super) fn environment_at(place: usize) -> Vec<(&'static str, String)> {
    let names = ["SCENE_PLACE", "CUDA_VISIBLE_DEVICES"].into_iter().take(1 + usize::from(is_alone()));
    names.map(|name| (name, (place % gpu_count()).to_string())).collect()
}

/// The lines that the virtual driver has recorded for this process. `None` on real GPUs.
pub fn records() -> Option<Vec<String>> {
    let path = format!("{}/{}", std::env::var("WARPRING_TEST_RECORDS").ok()?, std::process::id());
    Some(std::fs::read_to_string(path).unwrap().lines().map(String::from).collect())
}

/// On virtual GPUs: this process has opened one context.
pub fn assert_only_own_gpu_is_open() {
    let Some(records) = records() else { return };
    let others: Vec<_> = records.iter().filter(|line| !line.starts_with("access ")).collect();
    assert_eq!(others, [&format!("context {}", place())]);
}
