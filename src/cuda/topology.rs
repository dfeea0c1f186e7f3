//! Choices that depend only on who runs where. They take plain facts, so tests can inject any machine.

use crate::layout::Identity;
use crate::spec::uuid_text;
use crate::{Error, Result};

/// Ordinals differ between processes, so a ring names its GPU by UUID.
pub(crate) fn find_ordinal(ring: &str, uuid: &[u8; 16], visible: &[[u8; 16]]) -> Result<usize> {
    visible.iter().position(|candidate| candidate == uuid).ok_or_else(|| {
        Error::no_gpu(format!(
            "ring `{ring}` is on {}, which this process cannot see; add it to CUDA_VISIBLE_DEVICES, or use a host ring",
            uuid_text(uuid)
        ))
    })
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Route {
    SameGpu,
    /// To be proved with real stores before it is trusted.
    PeerAccess,
}

pub(crate) fn route(ring: &str, own: &[u8; 16], owner: &[u8; 16], can_access: impl FnOnce() -> bool) -> Result<Route> {
    if own == owner {
        Ok(Route::SameGpu)
    } else if can_access() {
        Ok(Route::PeerAccess)
    } else {
        Err(no_link(ring, own, owner, "has no peer access to it"))
    }
}

pub(crate) fn no_link(ring: &str, own: &[u8; 16], owner: &[u8; 16], why: &str) -> Error {
    Error::no_gpu(format!("ring `{ring}` is on {}, and {} {why}; use a host ring", uuid_text(owner), uuid_text(own)))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Sharing {
    /// A spinning kernel would keep the GPU from the peer.
    pub time_sliced: bool,
    pub reason: &'static str,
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
        Some(_) => (true, "the peer shares this GPU without MPS"),
    };
    Sharing { time_sliced, reason }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: [u8; 16] = [0xaa; 16];
    const B: [u8; 16] = [0xbb; 16];

    #[test]
    fn a_ring_s_gpu_is_found_by_uuid_whatever_the_order() {
        assert_eq!(find_ordinal("r", &B, &[A, B]).unwrap(), 1);
        assert_eq!(find_ordinal("r", &B, &[B, A]).unwrap(), 0);
        let hidden = find_ordinal("r", &B, &[A]).unwrap_err().to_string();
        assert!(hidden.contains("GPU-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb") && hidden.contains("CUDA_VISIBLE_DEVICES"));
    }

    #[test]
    fn two_gpus_without_peer_access_are_told_to_use_a_host_ring() {
        assert_eq!(route("r", &A, &A, || false).unwrap(), Route::SameGpu);
        assert_eq!(route("r", &A, &B, || true).unwrap(), Route::PeerAccess);
        assert!(
            route("r", &A, &B, || false).unwrap_err().to_string().contains("no peer access to it; use a host ring")
        );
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
