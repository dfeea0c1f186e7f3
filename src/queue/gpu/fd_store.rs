//! The descriptors of a queue's GPU memory, and those that its items enclose, wait in a socket that every holder has.
//! The kernel keeps them, so the memory outlives its putter and nobody serves it.

use std::collections::HashSet;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt};

use crate::error::During;
use crate::os::{Fd, socket};
use crate::{Error, Result};

/// The socket's two ends. Unlike the library's other descriptors, they pass to children.
pub struct FdStore {
    /// Where descriptors go in.
    pub posting: OwnedFd,
    /// Where they come out.
    pub collecting: OwnedFd,
}

impl FdStore {
    /// An empty one.
    pub fn create() -> Result<Self> {
        let (posting, collecting) = socket::pair().during("create a socket pair")?;
        _ = setsockopt(&posting, sockopt::SndBuf, &(1 << 20));
        let inheritable = |end: Fd| end.as_fd().try_clone_to_owned().during("duplicate a descriptor");
        Ok(Self { posting: inheritable(posting)?, collecting: inheritable(collecting)? })
    }

    /// `lap` is the one that posts it again, or else zero.
    pub(super) fn post(&self, number: u64, lap: u64, descriptors: &[Fd]) -> Result<()> {
        socket::send(&self.posting, bytemuck::bytes_of(&[number, lap]), &Vec::from_iter(descriptors))
            .during("keep the descriptor of an item's memory")
    }

    /// Goes once through the posts, drops those that are not `live`, and gives the descriptors of the one that is
    /// `wanted`.
    ///
    /// One caller at a time may, with a `lap` that none has had. It may die anywhere, since a post is dropped only
    /// after its copy is in.
    pub(super) fn go_round(&self, lap: u64, is_live: impl Fn(u64) -> bool, wanted: u64) -> Result<Option<Vec<Fd>>> {
        let (mut kept, mut found) = (HashSet::new(), None);
        loop {
            let mut words = [0u64; 2];
            let descriptors = match socket::peek(&self.collecting, bytemuck::bytes_of_mut(&mut words)) {
                Err(Errno::EAGAIN) | Ok((0, _)) => return Ok(found),
                Err(errno) => return Err(Error::os("take the descriptor of an item's memory", errno)),
                Ok(_) if words[1] == lap => return Ok(found),
                Ok((_, descriptors)) => descriptors,
            };
            if !descriptors.is_empty() && is_live(words[0]) && kept.insert(words[0]) {
                self.post(words[0], lap, &descriptors)?;
                found = if words[0] == wanted { Some(descriptors) } else { found };
            }
            socket::discard(&self.collecting);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lap_finds_any_post_and_keeps_one_of_each_that_is_live() {
        let (fd_store, events) = (FdStore::create().unwrap(), [(); 4].map(|()| Fd::new_event().unwrap()));
        // As a caller leaves it that died between posting 1 again and dropping the first.
        for (number, lap) in [(1, 0), (2, 0), (3, 0), (1, 7)] {
            fd_store.post(number, lap, &events[number as usize..][..1]).unwrap();
        }
        events[3].raise_event();
        let found = fd_store.go_round(8, |number| number != 2, 3).unwrap().unwrap();
        assert!(found[0].wait_readable(Default::default()));
        assert!(fd_store.go_round(9, |_| true, 2).unwrap().is_none());
        let left = std::iter::from_fn(|| {
            let mut words = [0u64; 2];
            socket::recv(&fd_store.collecting, bytemuck::bytes_of_mut(&mut words)).ok().map(|_| words)
        });
        assert_eq!(Vec::from_iter(left), [[1, 9], [3, 9]]);
    }
}
