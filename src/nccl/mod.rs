//! Standing in front of NCCL: which calls a group can take from one of its communicators, and which it should.
//! The library under nccl/ exports NCCL's functions, and `warpring run` puts that library in a program's way.
//!
//! Every rank must route a call alike, so a choice rests only on the call's kind, type, operation and count, and on
//! costs that the ranks share.

pub(crate) mod api;
mod cache;
mod call;
mod costs;
mod presence;
mod served;
mod tally;
mod trial;

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::Duration;

use bytemuck::{Pod, bytes_of_mut};

#[cfg(feature = "cli")]
pub(crate) use cache::{folders, keep};
pub use call::Call;
pub use presence::{Lineage, Presence};
pub use served::{Launch, Served};
#[cfg(feature = "cli")]
pub(crate) use tally::TALLIES;
pub use tally::Tally;

use crate::Result;
use crate::group::{Mesh, Topic, mix};
use crate::os::fork::PerProcess;
use crate::os::lock;

/// The name under which `warpring run` has loaded the real NCCL.
pub const NEXT: &str = "libwarpring-next-nccl.so";
/// The variable that carries `--serve`.
pub(crate) const SERVE: &str = "WARPRING_SERVE";
/// For each step. The ranks have just left NCCL's own set-up together.
const SET_UP: Duration = Duration::from_secs(60);

/// A line on standard error, unless this process has said it.
pub fn say_once(text: impl std::fmt::Display) {
    static SAID: PerProcess<Mutex<HashSet<String>>> = PerProcess::new();
    let line = format!("warpring: {text}\n");
    if lock(SAID.get()).insert(line.clone()) {
        // One write, so that the lines of several processes stay apart.
        _ = nix::unistd::write(std::io::stderr(), line.as_bytes());
    }
}

/// Every rank calls it, and gets rank 0's.
fn from_first_rank<T: Pod>(mesh: &Mesh, mut value: T) -> Result<T> {
    const AT_ONCE: usize = 48;
    for some in bytes_of_mut(&mut value).chunks_mut(AT_ONCE) {
        let mut own = [0; AT_ONCE];
        own[..some.len()].copy_from_slice(some);
        some.copy_from_slice(&mesh.meet(Topic::Join, own, SET_UP)?[0][..some.len()]);
    }
    Ok(value)
}

/// The same in every build.
pub(crate) fn digest(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |digest, &byte| mix(digest ^ u64::from(byte)))
}
