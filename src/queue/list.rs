//! The order of a queue's items: Michael and Scott's linked list, in memory that is reused.
//!
//! One compare-and-swap puts an item, and one takes it. Nobody holds a lock or a place, so a process may stop or die
//! anywhere. A node may be overwritten once the head has passed it. Whoever has read one therefore looks at the head or
//! the tail again before believing what it read.

use crate::Result;

pub(super) trait Word {
    fn get(&self) -> u64;
    fn set(&self, value: u64);
    fn replace(&self, old: u64, new: u64) -> bool;
}

/// The same for the standard library's atomics and for loom's.
macro_rules! word {
    ($atomic:ty) => {
        impl Word for $atomic {
            #[inline]
            fn get(&self) -> u64 {
                self.load(std::sync::atomic::Ordering::SeqCst)
            }

            #[inline]
            fn set(&self, value: u64) {
                self.store(value, std::sync::atomic::Ordering::Release);
            }

            #[inline]
            fn replace(&self, old: u64, new: u64) -> bool {
                use std::sync::atomic::Ordering::SeqCst;
                self.compare_exchange(old, new, SeqCst, SeqCst).is_ok()
            }
        }
    };
}
word!(std::sync::atomic::AtomicU64);
#[cfg(test)]
word!(loom::sync::atomic::AtomicU64);

#[repr(C)]
pub(super) struct Node<W> {
    /// The next node's link, or this one's own in the last. It is salted, so that no payload passes for it.
    pub next: W,
    /// How many items had been put, with this one.
    pub position: W,
}

/// A node's address, below the low half of its position. So a link is not seen twice when the address is.
pub(super) fn link(position: u64, address: u32) -> u64 {
    position << 32 | u64::from(address)
}

/// The oldest item, at the time of looking.
#[derive(Clone, Copy)]
pub(super) struct Front {
    head: u64,
    link: u64,
}

impl Front {
    pub fn address(&self) -> u32 {
        self.link as u32
    }
}

pub(super) trait List {
    type Word: Word;

    /// The link of the last item that was taken.
    fn head(&self) -> &Self::Word;
    /// The link of the last item that was put, or of the one before it. It is never behind the head.
    fn tail(&self) -> &Self::Word;
    fn salt(&self) -> u64;
    fn node(&self, address: u32) -> Result<&Node<Self::Word>>;

    /// The link in `end`, and that node's position and next link.
    #[inline]
    fn read(&self, end: &Self::Word) -> Result<[u64; 3]> {
        loop {
            let link = end.get();
            let node = self.node(link as u32)?;
            let (position, next) = (node.position.get(), node.next.get() ^ self.salt());
            if end.get() == link {
                return Ok([link, position, next]);
            }
        }
    }

    /// The last node's link and position. It finishes a put that has not moved the tail yet.
    #[inline]
    fn last(&self) -> Result<(u64, u64)> {
        loop {
            match self.read(self.tail())? {
                [link, position, next] if next == link => return Ok((link, position)),
                [link, _, next] => _ = self.tail().replace(link, next),
            }
        }
    }

    /// How many items have ever been taken. Every node with a lower position is free.
    #[inline]
    fn taken(&self) -> Result<u64> {
        Ok(self.read(self.head())?[1])
    }

    /// Adds the caller's node, unless `most` items wait. `announce` hears each position before it is tried.
    #[inline]
    fn append(&self, address: u32, most: Option<u64>, announce: impl Fn(u64)) -> Result<bool> {
        let own = self.node(address)?;
        loop {
            let (last, position) = self.last()?;
            if let Some(most) = most
                && position.saturating_sub(self.taken()?) >= most
            {
                return Ok(false);
            }
            let link = link(position + 1, address);
            announce(position + 1);
            own.position.set(position + 1);
            own.next.set(link ^ self.salt());
            if self.node(last as u32)?.next.replace(last ^ self.salt(), link ^ self.salt()) {
                self.tail().replace(last, link);
                return Ok(true);
            }
        }
    }

    #[inline]
    fn front(&self) -> Result<Option<Front>> {
        let [head, _, link] = self.read(self.head())?;
        Ok((link != head).then_some(Front { head, link }))
    }

    /// If so, what has been read of the item so far is right.
    #[inline]
    fn is_front(&self, front: Front) -> bool {
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        self.head().get() == front.head
    }

    /// False if another getter was first, and then what has been read of the item may be torn.
    #[inline]
    fn take(&self, front: Front) -> bool {
        if self.tail().get() == front.head {
            self.tail().replace(front.head, front.link);
        }
        self.head().replace(front.head, front.link)
    }
}
