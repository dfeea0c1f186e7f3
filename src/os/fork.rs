//! Tells a forked child from its parent, and closes our descriptors in the child.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Mutex, MutexGuard, Once};

use nix::libc;

use super::heirs::Estate;

/// What a child must deal with.
pub(super) struct Owned {
    pub descriptors: BTreeSet<RawFd>,
    pub estate: Estate,
}

type ForkLock = MutexGuard<'static, Owned>;

static GENERATION: AtomicU64 = AtomicU64::new(0);
static FORKS: AtomicU64 = AtomicU64::new(0);
static OWNED: Mutex<Owned> = Mutex::new(Owned { descriptors: BTreeSet::new(), estate: Estate::new() });
thread_local!(static HELD_ACROSS_FORK: Cell<Option<ForkLock>> = const { Cell::new(None) });

/// Changes in the child at every fork.
#[inline]
pub fn generation() -> u64 {
    GENERATION.load(Relaxed)
}

/// Changes in both the parent and the child at every fork.
pub(crate) fn count() -> u64 {
    FORKS.load(Relaxed)
}

/// No fork happens while the guard lives.
pub(super) fn hold() -> ForkLock {
    extern "C" fn before() {
        let mut owned = super::lock(&OWNED);
        owned.estate.before_fork(FORKS.fetch_add(1, Relaxed) + 1);
        HELD_ACROSS_FORK.set(Some(owned));
    }
    extern "C" fn in_parent() {
        HELD_ACROSS_FORK.take().iter_mut().for_each(|owned| owned.estate.in_parent());
    }
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
        let Some(mut owned) = HELD_ACROSS_FORK.take() else { return };
        owned.estate.in_child();
        for &descriptor in &owned.descriptors {
            // SAFETY: its `Fd` belongs to an older generation, so nothing will use or close it again.
            unsafe { libc::close(descriptor) };
        }
        // Freeing is not safe here if the parent had other threads.
        std::mem::forget(std::mem::take(&mut owned.descriptors));
    }
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers take one lock, make system calls, and never unwind.
    HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
    super::lock(&OWNED)
}

/// A value that a forked child never drops.
pub(crate) struct ParentOnly<T> {
    value: ManuallyDrop<T>,
    generation: u64,
}

impl<T> ParentOnly<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), generation: generation() }
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation != generation()
    }
}

impl<T> std::ops::Deref for ParentOnly<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> std::ops::DerefMut for ParentOnly<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for ParentOnly<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: this is the only place that drops it.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// A global that a forked child makes anew, since the parent's may be locked for ever.
pub struct PerProcess<T>(AtomicPtr<ParentOnly<T>>);

impl<T: Default + Sync> PerProcess<T> {
    /// For a static.
    #[expect(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// This process's value.
    pub fn get(&'static self) -> &'static T {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: only leaked boxes are stored.
            if let Some(value) = unsafe { current.as_ref() }.filter(|value| !value.is_inherited()) {
                return value;
            }
            drop(hold());
            let fresh = Box::leak(Box::new(ParentOnly::new(T::default())));
            _ = self.0.compare_exchange(current, fresh, AcqRel, Acquire);
        }
    }
}

/// Tells this process from every other, across containers too.
pub(crate) fn process_token() -> u64 {
    static SEED: PerProcess<RandomState> = PerProcess::new();
    SEED.get().hash_one(std::process::id())
}

/// Another at each call, and in each process.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(process_token())
}
