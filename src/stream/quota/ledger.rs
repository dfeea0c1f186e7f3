//! The entries of all who wait on one GPU. Under MPS it is a file beside the rings' names, which the last process
//! removes. Otherwise other processes' kernels are never resident beside ours, and it is private.
//!
//! Nothing is locked, so a stopped process holds nobody up. Each row has one writer, and every access is sequentially
//! consistent: of two that raise their entries and then read, at least one sees both.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::demand::Entry;
use crate::layout::LAYOUT_VERSION;
use crate::os::{Mapping, Presence, commit, fork};
use crate::rendezvous::{Name, SharedFile};
use crate::spec::uuid_text;
use crate::{Gpu, Result};

const ROWS: usize = 4096;
const ENTRY_WORDS: usize = size_of::<Entry>() / 8;

#[repr(C)]
struct Page {
    /// Changes when someone has less than it wants.
    requests: AtomicU64,
    /// No row from there on has ever been used.
    rows_used: AtomicU64,
    rows: [Row; ROWS],
}

#[repr(C)]
struct Row {
    /// The byte of the file on which its process has a `Presence`, or zero.
    owner: AtomicU64,
    entry: [AtomicU64; ENTRY_WORDS],
}

pub(super) struct Ledger {
    mapping: Mapping,
    shared: Option<(Presence, SharedFile)>,
}

fn own_byte() -> u64 {
    fork::process_token() >> 2 | 1
}

impl Ledger {
    pub fn open(gpu: Gpu) -> Result<Self> {
        let name = || Name::resolve(&format!("{}-v{LAYOUT_VERSION}", uuid_text(&gpu.uuid())));
        match gpu.is_under_mps().then(|| Self::shared_as(&name()?)) {
            Some(Ok(shared)) => return Ok(shared),
            Some(Err(why)) => tracing::warn!("this process cannot share the SMs of {gpu:?} with others: {why}"),
            None => {}
        }
        Ok(Self { mapping: Mapping::new(&Mapping::create_file(size_of::<Page>())?, size_of::<Page>())?, shared: None })
    }

    fn shared_as(name: &Name) -> Result<Self> {
        let shared = SharedFile::open(name)?;
        commit(shared.file.as_fd(), 0, size_of::<Page>())?;
        let presence = Presence::of_process(shared.file.as_fd(), own_byte())?;
        Ok(Self { mapping: Mapping::new(&shared.file, size_of::<Page>())?, shared: Some((presence, shared)) })
    }

    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    #[inline]
    fn page(&self) -> &Page {
        // SAFETY: the mapping is that long, and any bits are a `Page`.
        unsafe { &*self.mapping.start().cast() }
    }

    #[inline]
    pub fn requests(&self) -> u64 {
        self.page().requests.load(Relaxed)
    }

    /// Asks everyone to give back what they no longer use.
    pub fn request_room(&self) {
        self.page().requests.fetch_add(1, Relaxed);
    }

    /// `None` if every row is taken.
    pub fn add(&self) -> Option<usize> {
        let (page, own) = (self.page(), own_byte());
        let row = page.rows.iter().position(|row| row.owner.compare_exchange(0, own, SeqCst, Relaxed).is_ok())?;
        page.rows_used.fetch_max(row as u64 + 1, SeqCst);
        Some(row)
    }

    pub fn write(&self, row: usize, entry: Entry) {
        let words: [u64; ENTRY_WORDS] = bytemuck::cast(entry);
        self.page().rows[row].entry.iter().zip(words).for_each(|(to, word)| to.store(word, SeqCst));
    }

    pub fn remove(&self, row: usize) {
        self.write(row, Entry::default());
        self.page().rows[row].owner.store(0, SeqCst);
    }

    /// The entries with their rows. It frees those of dead processes.
    pub fn read(&self) -> (Vec<usize>, Vec<Entry>) {
        let (page, mut alive) = (self.page(), HashMap::from([(own_byte(), true)]));
        let exists =
            |owner| self.shared.as_ref().is_none_or(|(_, shared)| Presence::exists(shared.file.as_fd(), owner));
        let live = |(_, row): &(usize, &Row)| match row.owner.load(SeqCst) {
            0 => false,
            owner if *alive.entry(owner).or_insert_with(|| exists(owner)) => true,
            dead => (row.owner.compare_exchange(dead, 0, SeqCst, Relaxed), false).1,
        };
        let entry_in = |row: &Row| -> Entry { bytemuck::cast(row.entry.each_ref().map(|word| word.load(SeqCst))) };
        let used = page.rows.iter().take(page.rows_used.load(SeqCst) as usize);
        used.enumerate().filter(live).map(|(number, row)| (number, entry_in(row))).unzip()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_see_each_other_s_entries_but_not_a_dead_one_s_and_the_last_removes_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let name = Name::resolve(folder.path().join("gpu").to_str().unwrap()).unwrap();
        let [one, other] = [(); 2].map(|()| Ledger::shared_as(&name).unwrap());
        let entries = [1, 2, 3].map(|party| Entry { party, ..Entry::default() });
        entries.iter().for_each(|&entry| one.write(one.add().unwrap(), entry));
        let neighbour = Presence::of_process(one.shared.as_ref().unwrap().1.file.as_fd(), 2).unwrap();
        one.page().rows[1].owner.store(2, SeqCst);
        assert_eq!(other.read().1, entries);
        drop(neighbour);
        one.remove(0);
        assert_eq!(other.read(), (vec![2], vec![entries[2]]));
        drop(one);
        assert!(name.lock_path().exists());
        drop(other);
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
