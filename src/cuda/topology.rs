//! Choices that depend only on who runs where. They take plain facts, so tests can inject any machine.

use std::sync::Once;

use crate::Error;
use crate::layout::Identity;
use crate::spec::uuid_text;

/// The ordinal to reach memory through. `owner` is `None` if its GPU is hidden, and `open` have contexts already.
pub(super) fn nearest(owner: Option<usize>, open: &[usize], can_access: impl Fn(usize, usize) -> bool) -> usize {
    match owner {
        Some(owner) if open.contains(&owner) => owner,
        Some(owner) => open.iter().copied().find(|&gpu| can_access(gpu, owner)).unwrap_or(owner),
        None => open.first().copied().unwrap_or(0),
    }
}

/// Why one GPU cannot use another's memory. The later ones hold whichever handles share it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NoLink {
    /// The driver will not map it, and the process cannot see its GPU.
    Hidden = 1,
    Refused,
    StoresLost,
    NoPeerAccess,
}

impl NoLink {
    pub const ALL: [Self; 4] = [Self::Hidden, Self::Refused, Self::StoresLost, Self::NoPeerAccess];

    pub fn depends_on_handles(self) -> bool {
        self <= Self::Refused
    }
}

#[derive(Debug)]
pub(crate) struct Unreachable {
    pub why: NoLink,
    /// The driver's own error.
    pub refusal: Option<Error>,
}

impl From<NoLink> for Unreachable {
    fn from(why: NoLink) -> Self {
        Self { why, refusal: None }
    }
}

impl Unreachable {
    pub fn to_error(&self, ring: &str, own: &[u8; 16], owner: &[u8; 16]) -> Error {
        let (own, refusal) =
            (uuid_text(own), self.refusal.as_ref().map_or(String::new(), |error| format!(" ({error})")));
        let trouble = match self.why {
            NoLink::Hidden => format!(
                "which this process cannot see, and the driver will not map it for {own}{refusal}; make that GPU visible \
                 (CUDA_VISIBLE_DEVICES, or the job's devices), ask for IPC handles, or"
            ),
            NoLink::Refused => format!("and the driver will not map it for {own}{refusal};"),
            NoLink::StoresLost => format!("and {own} reports peer access, but its stores do not arrive;"),
            NoLink::NoPeerAccess => format!("and {own} has no peer access to it;"),
        };
        Error::no_gpu(format!("ring `{ring}` is on {}, {trouble} use a host ring", uuid_text(owner)))
    }
}

/// Once for each process, since the remedy is the same for all its rings and groups.
pub(crate) fn warn_of_taking_turns(name: &str) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        tracing::warn!(
            "the processes of `{name}` take turns on one GPU, so each wait costs a context switch; under MPS it would not"
        );
    });
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Sharing {
    /// A spinning kernel would keep the GPU from the peer, or from its display.
    pub time_sliced: bool,
    pub reason: &'static str,
}

pub(crate) const WATCHDOG: &str = "a GPU has a display's watchdog, which would end a kernel that waits long";
const TAKES_TURNS: &str = "the peer shares this GPU without MPS";

impl Sharing {
    /// It is known, and not only feared.
    pub fn takes_turns(&self) -> bool {
        self.reason == TAKES_TURNS
    }
}

/// `peer` is `None` until the peer has said where it runs.
pub(crate) fn sharing(own: &Identity, peer: Option<&Identity>) -> Sharing {
    let (time_sliced, reason) = match peer {
        None if own.mps != 0 => (false, "this process is under MPS"),
        None => (true, "the peer may turn out to share this GPU"),
        Some(peer) if peer.gpu == [0; 16] => (false, "the peer uses no GPU"),
        Some(peer) if peer.gpu != own.gpu => (false, "the peer is on another GPU"),
        Some(peer) if peer.process == own.process => (false, "the peer is in this process"),
        Some(peer) if peer.mps != 0 && own.mps != 0 => (false, "both ends are under MPS"),
        Some(_) => (true, TAKES_TURNS),
    };
    Sharing { time_sliced, reason }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: [u8; 16] = [0xaa; 16];
    const B: [u8; 16] = [0xbb; 16];

    #[test]
    fn memory_is_reached_through_a_gpu_that_is_open_already() {
        let islands = |from: usize, to: usize| from / 4 == to / 4;
        assert_eq!(nearest(Some(2), &[1, 2], islands), 2);
        assert_eq!(nearest(Some(2), &[5, 3], islands), 3);
        assert_eq!(nearest(Some(2), &[5], islands), 2);
        assert_eq!(nearest(Some(2), &[], islands), 2);
        assert_eq!((nearest(None, &[5], islands), nearest(None, &[], islands)), (5, 0));
    }

    #[test]
    fn a_gpu_with_no_link_is_told_why_and_what_to_do() {
        let [hidden, refused, lost, denied] =
            NoLink::ALL.map(|why| Unreachable::from(why).to_error("r", &A, &B).to_string());
        assert!(
            hidden.contains("is on GPU-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb")
                && hidden.contains("CUDA_VISIBLE_DEVICES")
        );
        assert!(
            refused.contains("will not map it for GPU-aaaaaaaa") && lost.contains("do not arrive; use a host ring")
        );
        assert!(denied.contains("no peer access to it; use a host ring"));
    }

    #[test]
    fn an_end_parks_only_when_it_may_keep_the_gpu_from_its_peer() {
        let at = |process, mps, gpu| Identity { process, mps, gpu };
        let cases = [
            (at(1, 0, A), None, true),
            (at(1, 1, A), None, false),
            (at(1, 0, A), Some(at(2, 0, A)), true),
            (at(1, 1, A), Some(at(2, 0, A)), true),
            (at(1, 0, A), Some(at(2, 1, A)), true),
            (at(1, 1, A), Some(at(2, 1, A)), false),
            (at(1, 0, A), Some(at(1, 0, A)), false),
            (at(1, 0, A), Some(at(2, 0, B)), false),
            (at(1, 0, A), Some(at(2, 0, [0; 16])), false),
        ];
        for (own, peer, parks) in cases {
            assert_eq!(sharing(&own, peer.as_ref()).time_sliced, parks, "{own:?} with {peer:?}");
        }
    }
}
