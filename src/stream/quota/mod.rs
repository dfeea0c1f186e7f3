//! Shares a GPU's SMs among the kernels that wait on it, across groups, rings and processes.
//!
//! If waiting blocks took every SM, the peer that they wait for could never run. So a rank or an end asks for its blocks
//! before it launches them, and makes do with what is free. That is its own choice: no peer needs to know of it.
//! It holds them until someone asks for room and its queued work has run. What a graph has, it holds until that is gone.

mod account;
mod demand;
mod ledger;

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use account::{Account, Allowance};
use demand::Demand;
pub(crate) use demand::{Footprint, budget};
use ledger::Ledger;

use super::Turn;
use crate::cuda::reclaim::{self, Activity, Work};
use crate::cuda::{CaptureState, StreamHandle};
use crate::os::chores::Chore;
use crate::os::fork::{self, PerProcess};
use crate::os::lock;
use crate::{Gpu, Result};

/// A graph that gets this many times fewer blocks than it wants is worth a warning.
const STARVED: u32 = 8;
/// A graph keeps what it gets, so a capture waits this long for its share, which an idle process gives back within a chore's
/// pause. It does so at most once in the second span.
const CAPTURES_WAIT: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(10));

const EAGER: u64 = u64::MAX;

/// This process's accounts for one GPU.
struct Book {
    gpu: Gpu,
    budget: u32,
    ledger: Ledger,
    accounts: Mutex<HashMap<u64, Account>>,
    /// The ledger's count of requests at the last review.
    reviewed: AtomicU64,
    chore: Chore,
}

static BOOKS: PerProcess<Mutex<Vec<Weak<Book>>>> = PerProcess::new();

impl Book {
    fn of(gpu: Gpu) -> Result<Arc<Self>> {
        let mut books = lock(BOOKS.get());
        books.retain(|book| book.strong_count() > 0);
        if let Some(book) = books.iter().filter_map(Weak::upgrade).find(|book| book.gpu == gpu) {
            return Ok(book);
        }
        let (budget, ledger) = (budget(gpu.multiprocessors()?), Ledger::open(gpu)?);
        let (accounts, reviewed, chore) = Default::default();
        let book = Arc::new(Self { gpu, budget, ledger, accounts, reviewed, chore });
        books.push(Arc::downgrade(&book));
        Ok(book)
    }

    #[inline]
    fn has_request(&self) -> bool {
        self.ledger.requests() != self.reviewed.load(Relaxed)
    }

    /// `launching` is the caller's own account and stream, unless this is a chore.
    fn answer_request(&self, accounts: &mut HashMap<u64, Account>, launching: Option<(u64, StreamHandle)>) {
        let requests = self.ledger.requests();
        if requests == self.reviewed.load(Relaxed) {
            return;
        }
        self.forget_graphs(accounts);
        let _entered = self.gpu.enter_aside();
        reclaim::outside_captures(launching.is_some(), || {
            self.reviewed.store(requests, Relaxed);
            for (&number, account) in accounts {
                if let Some((_, stream)) = launching.filter(|&(own, _)| own == number) {
                    account.review(&self.ledger, self.gpu, Some(&Work::On(stream)));
                } else if let Some(Ok(activity)) = account.activity.upgrade().as_deref().map(Mutex::try_lock) {
                    account.review(&self.ledger, self.gpu, activity.last.as_ref());
                }
            }
        });
    }

    fn forget_graphs(&self, accounts: &mut HashMap<u64, Account>) {
        accounts.values_mut().for_each(|account| account.forget_graphs(&self.ledger));
    }

    /// So that an idle process answers too.
    fn answer_as_a_chore(self: &Arc<Self>) {
        self.chore.request(|| {
            let book = Arc::downgrade(self);
            move || {
                let Some(book) = book.upgrade() else { return false };
                let accounts = &mut *lock(&book.accounts);
                book.answer_request(accounts, None);
                accounts.values().any(Account::may_give_back)
            }
        });
    }
}

/// A graph drops it as it goes.
struct GraphsClaim {
    life: Option<Arc<()>>,
    book: Weak<Book>,
}

impl Drop for GraphsClaim {
    /// The driver's thread must not wait, so if the accounts are in use, the next request sees to it.
    fn drop(&mut self) {
        self.life = None;
        if let Some(book) = self.book.upgrade()
            && let Ok(mut accounts) = book.accounts.try_lock()
        {
            book.forget_graphs(&mut accounts);
        }
    }
}

/// One rank's or end's. Its holder drops it only when its queued work has run.
pub(crate) struct Quota {
    book: Arc<Book>,
    number: u64,
    allowance: Arc<Allowance>,
    /// Of the call in hand.
    stream: AtomicUsize,
    /// The id of its capture, or `EAGER`.
    capture: AtomicU64,
    /// When a capture last began to wait for its share.
    waited: Mutex<Option<Instant>>,
    has_warned: AtomicBool,
}

impl Quota {
    /// `party` is the same in all `members` of a group or ring. Those are zero unless all of them spin on this GPU.
    pub fn new(gpu: Gpu, party: u64, members: usize, activity: &Arc<Mutex<Activity>>) -> Result<Arc<Self>> {
        let (book, number) = (Book::of(gpu)?, fork::random());
        let account = Account::new(party, members, Arc::downgrade(activity));
        let allowance = account.allowance.clone();
        lock(&book.accounts).insert(number, account);
        Ok(Arc::new(Self {
            book,
            number,
            allowance,
            stream: 0.into(),
            capture: EAGER.into(),
            waited: Mutex::default(),
            has_warned: false.into(),
        }))
    }

    /// Comes before a call's `fit`s. The turn must stay noted until those have been launched.
    #[inline]
    pub fn begin_call(&self, turn: &Turn) {
        // A capture that cannot be asked for its id has failed.
        let capture = if turn.is_capturing { turn.stream.capture().map_or(EAGER - 1, |it| it.id) } else { EAGER };
        let is_elsewhere = turn.stream.0 as usize != self.stream.load(Relaxed) || turn.stream.is_per_thread();
        if is_elsewhere && !self.allowance.has_moved.load(Relaxed)
            || capture != self.capture.load(Relaxed)
            || self.book.has_request()
        {
            self.allowance.granted.store(0, Relaxed);
        }
        self.stream.store(turn.stream.0 as usize, Relaxed);
        self.capture.store(capture, Relaxed);
    }

    /// As much of `grid` as may be launched now, which is at least one block.
    #[inline]
    pub fn fit(&self, grid: Footprint) -> Footprint {
        let granted: Demand = bytemuck::cast(self.allowance.granted.load(Relaxed));
        if granted.covers(grid.demand()) { grid } else { self.negotiate(grid) }
    }

    #[cold]
    fn negotiate(&self, grid: Footprint) -> Footprint {
        let (book, stream) = (&self.book, StreamHandle(self.stream.load(Relaxed) as _));
        let capture = Some(self.capture.load(Relaxed)).filter(|&id| id != EAGER);
        let (is_capturing, mut accounts) = (capture.is_some(), lock(&book.accounts));
        if let Some(life) = capture.and_then(|id| self.account_in(&mut accounts).add_graph(id)) {
            // If the driver refuses, the blocks stay held.
            let claim = |state: CaptureState| state.keep(GraphsClaim { life: Some(life), book: Arc::downgrade(book) });
            _ = stream.capture().and_then(claim);
        }
        let ask = |accounts: &mut HashMap<u64, Account>| {
            self.account_in(accounts).note_stream(stream, is_capturing);
            book.answer_request(accounts, Some((self.number, stream)));
            let account = self.account_in(accounts);
            account.standing_cap(grid, capture).ok_or_else(|| account.ask(&book.ledger, grid, capture, book.budget))
        };
        let mut cap = match ask(&mut accounts) {
            Err(cap) if grid.within(cap) != grid => {
                book.ledger.request_room();
                let (Ok(cap) | Err(cap)) = ask(&mut accounts);
                tracing::debug!("other waits share {:?}, so {grid:?} becomes {:?}", book.gpu, grid.within(cap));
                cap
            }
            Ok(cap) | Err(cap) => cap,
        };
        while is_capturing && self.account_in(&mut accounts).lacks_share() && self.may_wait() {
            drop(accounts);
            std::thread::sleep(Duration::from_millis(1));
            accounts = lock(&book.accounts);
            book.forget_graphs(&mut accounts);
            cap = self.account_in(&mut accounts).ask(&book.ledger, grid, capture, book.budget);
        }
        if is_capturing && cap * STARVED <= grid.blocks && !self.has_warned.swap(true, Relaxed) {
            tracing::warn!(
                "a captured call gets {cap} of the {} blocks that it wants, so its replays will be slow: other groups or \
                 rings hold the SMs of {:?}. Warm all up before you capture any, or limit their blocks",
                grid.blocks,
                book.gpu
            );
        }
        self.account_in(&mut accounts).note_launch(grid.within(cap), capture);
        if book.ledger.is_shared() && reclaim::are_captures_watched() {
            book.answer_as_a_chore();
        }
        grid.within(cap)
    }

    fn may_wait(&self) -> bool {
        let mut waited = lock(&self.waited);
        waited.take_if(|since| since.elapsed() > CAPTURES_WAIT.1);
        waited.get_or_insert_with(Instant::now).elapsed() < CAPTURES_WAIT.0
    }

    fn account_in<'a>(&self, accounts: &'a mut HashMap<u64, Account>) -> &'a mut Account {
        accounts.get_mut(&self.number).expect("only `drop` removes it")
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        let account = lock(&self.book.accounts).remove(&self.number);
        account.and_then(|account| account.row).inspect(|&row| self.book.ledger.remove(row));
    }
}
