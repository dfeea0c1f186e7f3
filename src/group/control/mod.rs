//! What the ranks' CPUs share. Every pair of ranks has one connection, and the whole group one page of words.

mod connect;
mod fault;
mod hold;
mod meeting;
mod member;
mod mesh;
mod page;
mod roster;
mod shrink;
mod split;
mod step;

pub(super) use fault::{Fault, FaultKind};
pub use member::Member;
pub(super) use member::{ByPeer, section_of};
pub use mesh::Mesh;
pub(super) use mesh::Purpose;
pub(super) use page::{GroupPage, PeerWords, RankPage};
pub(super) use roster::Roster;
pub(super) use step::Step;
