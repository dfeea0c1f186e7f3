//! A group that stands beside one of NCCL's communicators.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::Zeroable;
use smallvec::SmallVec;

use super::api::{Comm, Nccl};
use super::cache::Cache;
use super::call::{Call, Translated};
use super::costs::Costs;
use super::{Presence, SERVE, SET_UP, Tally, digest, from_first_rank, say_once, trial};
use crate::cuda::{Event, StreamHandle, call, driver_version};
use crate::group::{Communicator, MOST_LISTED, MOST_RANKS, Member, Mesh, Options, Span, Task, Topic};
use crate::os::lock;
use crate::stream::{FailureHold, Notifier, Release};
use crate::{Error, Gpu, GroupHandle, RawStream, Result, wait};

/// A slow rank is no failure, since it is none for NCCL.
const NEVER: Duration = Duration::MAX;
/// Many programs end a rank with no word to NCCL. The others get this long to see that their own calls are done.
const GRACE: Duration = Duration::from_millis(500);
/// The starts of the variables that change NCCL's speed.
const SETTINGS: [&str; 12] =
    ["ALGO", "BUFFSIZE", "CTA", "CUMEM", "GRAPH_MIXING", "MAX_", "MIN_", "NTHREADS", "NVLS", "P2P", "PROTO", "SHM"];

/// As with NCCL, only an abort lets a failed call's stream go. Many programs never ask for errors, and theirs ends.
struct UntilAborted;

impl Notifier for UntilAborted {
    fn tell(&mut self, cause: &Error, _: bool) -> bool {
        say_once(cause);
        false
    }

    fn patience(&self, _: Duration) -> Duration {
        Duration::from_secs(30)
    }
}

pub struct Served {
    group: Mutex<Communicator>,
    mesh: Mesh,
    handle: GroupHandle,
    hold: Option<Arc<FailureHold>>,
    gpu: Gpu,
    costs: Costs,
    serves_all: bool,
    has_windows: AtomicBool,
}

/// Calls that are one launch.
pub struct Launch(SmallVec<[Translated; 1]>);

fn launches_of(calls: &[Translated]) -> impl Iterator<Item = &[Translated]> {
    calls.chunk_by(Translated::coalesces_with).flat_map(|run| run.chunks(MOST_LISTED))
}

impl Served {
    /// Every rank calls it, and all get a group or none does. It says why not.
    ///
    /// # Safety
    /// `comm` must be ready, and stay alive meanwhile.
    pub unsafe fn beside(nccl: &Nccl, comm: Comm, presence: Presence, max_blocks: Option<u32>) -> Option<Self> {
        let ask = |function: unsafe fn(&Nccl, Comm, *mut c_int) -> c_int| {
            let mut answer = 0;
            // SAFETY: the caller's promise, and `answer` outlives the call.
            nccl.outcome("a question to NCCL", unsafe { function(nccl, comm, &mut answer) }).map(|()| answer as usize)
        };
        let join = || {
            let (rank, size) = (ask(Nccl::ncclCommUserRank)?, ask(Nccl::ncclCommCount)?);
            let present = if (2..=MOST_RANKS).contains(&size) { presence.count()? } else { 0 };
            if present != size {
                let why = match present {
                    0 => format!("it has {size} ranks, and a group has 2 to {MOST_RANKS}"),
                    _ => format!("not all of its {size} ranks are on this machine and under `warpring run`"),
                };
                return if rank == 0 && size > 1 { Err(Error::invalid(why)) } else { Ok(None) };
            }
            let mesh = Mesh::connect(Member::new(&presence.group, rank, size)?, SET_UP)?;
            mesh.set_up(|| Self::on(&mesh, Gpu::new(ask(Nccl::ncclCommCuDevice)?)?, nccl, max_blocks))
        };
        let outcome = join().inspect_err(|error| match error {
            Error::Interrupted => {}
            error => say_once(format_args!("a communicator runs on NCCL alone: {error}")),
        });
        outcome.ok()?
    }

    fn on(mesh: &Mesh, gpu: Gpu, nccl: &Nccl, max_blocks: Option<u32>) -> Result<Option<Self>> {
        Release::ByBinding(|| Box::new(UntilAborted)).use_in_this_process();
        mesh.describe(&format!("NCCL communicator {}", &mesh.member().name[5..13]));
        let usual = Options::on(Some(gpu))?;
        let mut group = Communicator::on(mesh.clone(), Options { holds: false, has_channels: false, ..usual }, SET_UP)?;
        group.set_max_blocks(max_blocks)?;
        group.queue_freely(std::env::var_os("NCCL_GRAPH_MIXING_SUPPORT").is_none_or(|mixes| mixes != "0"));
        let cache = Cache::of(machine(&group, gpu, nccl, max_blocks)?);
        let is_first = mesh.member().rank == 0;
        let known = is_first.then(|| cache.load()).flatten();
        let costs = match known {
            _ if from_first_rank(mesh, u8::from(known.is_some()))? == 0 => {
                let own = trial::run(nccl, &mut group, gpu, max_blocks)?;
                if is_first { cache.store(own) } else { own }
            }
            known => known.unwrap_or(Costs::zeroed()),
        };
        let costs = from_first_rank(mesh, costs)?;
        usual.holds.then(|| group.hold_on_failure()).transpose()?;
        // The last step that can fail, and it fails in all ranks or in none.
        let wishes = mesh.meet(Topic::Join, u8::from(std::env::var_os(SERVE).is_some_and(|it| it == "all")), NEVER)?;
        let (serves_all, handle, hold) = (wishes.contains(&1), group.handle(), group.hold());
        if !serves_all && !costs.favour_any() {
            is_first.then(|| say_once("a communicator runs on NCCL alone, which is as fast at every call here"));
            return Ok(None);
        }
        let (group, mesh, has_windows) = (Mutex::new(group), mesh.clone(), false.into());
        Ok(Some(Self { group, mesh, handle, hold, gpu, costs, serves_all, has_windows }))
    }

    /// The launch for a call that is better served than not, if it comes alone.
    #[inline]
    pub fn offer(&self, call: &Call) -> Option<Launch> {
        let call = call.translate(self.mesh.member().rank, self.mesh.member().size)?;
        let pays = || !self.has_windows.load(Relaxed) && self.costs.favour([&[call][..]].into_iter());
        (self.costs.is_checked(call.kind) && (self.serves_all || pays())).then(|| Launch([call].into()))
    }

    /// The launches for what it has offered in one group, unless all of that is better left to NCCL. A collective that
    /// NCCL has in that group anyway carries small ones for nothing.
    pub fn coalesce<'a>(&self, offers: impl Iterator<Item = &'a Launch>, has_others: bool) -> Option<Vec<Launch>> {
        let calls = Vec::from_iter(offers.flat_map(|offer| &offer.0).copied());
        let pays = self.serves_all || !has_others && self.costs.favour(launches_of(&calls));
        pays.then(|| launches_of(&calls).map(|calls| Launch(calls.into())).collect())
    }

    /// NCCL has faster kernels for the buffers that every rank has now registered.
    pub fn note_window(&self) {
        self.has_windows.store(true, Relaxed);
    }

    /// # Safety
    /// The terms of NCCL's calls hold.
    #[inline]
    pub unsafe fn launch(&self, Launch(calls): &Launch) -> Result<()> {
        let stream = StreamHandle(calls[0].stream as _);
        // SAFETY: the caller's promise.
        unsafe {
            if calls.iter().all(|call| call.stream == calls[0].stream && !call.needs_copy) {
                self.submit(calls, stream)
            } else {
                // The other ranks have launched theirs.
                self.submit_awkward(calls.to_vec(), stream).inspect_err(|_| _ = self.mesh.give_up())
            }
        }
    }

    #[inline]
    unsafe fn submit(&self, calls: &[Translated], stream: StreamHandle) -> Result<()> {
        let tasks = SmallVec::<[_; 1]>::from_iter(calls.iter().map(|call| Task::Collective(call.collective())));
        // SAFETY: the caller's promise.
        unsafe { lock(&self.group).submit(&tasks, &RawStream::short_lived(stream.0.cast()), NEVER) }
            .map(|()| Tally::of_process().note_served(calls.len()))
    }

    /// Only this rank knows its streams and addresses, so those have no say in what is one launch.
    #[cold]
    unsafe fn submit_awkward(&self, mut calls: Vec<Translated>, stream: StreamHandle) -> Result<()> {
        let (_entered, event) = (self.gpu.enter()?, Event::new(self.gpu)?);
        let others = Vec::from_iter(calls.iter().map(|call| StreamHandle(call.stream as _)).filter(|&it| it != stream));
        others.iter().try_for_each(|&other| event.chain(other, stream))?;
        // SAFETY: the caller's promise. Each copy is made and freed in the stream's order.
        unsafe {
            for call in calls.iter_mut().filter(|call| call.needs_copy) {
                let (Span { address, len }, mut copy) = (call.input(), 0);
                call!(cuMemAllocAsync(&mut copy, len, stream.0))?;
                call!(cuMemcpyAsync(copy, address, len, stream.0))?;
                *call = call.reading(copy);
            }
            self.submit(&calls, stream)?;
            for call in calls.iter().filter(|call| call.needs_copy) {
                call!(cuMemFreeAsync(call.input().address, stream.0))?;
            }
        }
        others.iter().try_for_each(|&other| event.chain(stream, other))
    }

    /// That of one of its calls, or a rank's death. Any thread may ask at any time, and no stream goes on for it.
    pub fn failure(&self) -> Option<Error> {
        let is_bereaved = self.mesh.roster().bereaved_at.get().is_some_and(|since| since.elapsed() > GRACE);
        self.mesh.check().err().or_else(|| is_bereaved.then(|| self.mesh.first_cause()).flatten())
    }

    /// Waits until its calls have run, or one has failed.
    pub fn flush(&self) -> Result<()> {
        let has_graphs = {
            let group = &mut *lock(&self.group);
            group.synchronize().map(|()| group.is_captured())?
        };
        // Only the whole context knows of replays. A driver that cannot be asked leaves them to NCCL's own frees.
        let Some(Ok(end)) = has_graphs.then(|| Event::after_all_work(self.gpu)) else { return Ok(()) };
        wait::for_gpu(|| self.mesh.check().map(|()| end.is_over()))
    }

    /// Fails its calls, and lets their streams go. Any thread may call it.
    pub fn abort(&self) {
        self.handle.abort();
        FailureHold::free_told(self.hold.as_slice());
    }

    /// For a process that exits, which is no death.
    pub fn leave(&self) {
        self.mesh.leave();
    }
}

/// Tells apart all that the costs depend on.
fn machine(group: &Communicator, gpu: Gpu, nccl: &Nccl, max_blocks: Option<u32>) -> Result<u64> {
    let mut gpus = group.mesh().meet(Topic::Join, gpu.uuid(), SET_UP)?;
    let counts =
        |name: &str| name.strip_prefix("NCCL_").is_some_and(|rest| SETTINGS.iter().any(|it| rest.starts_with(it)));
    let mut settings = Vec::from_iter(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(counts)));
    gpus.sort_unstable();
    settings.sort_unstable();
    let versions = (env!("CARGO_PKG_VERSION"), crate::layout::LAYOUT_VERSION, nccl.version(), driver_version()?);
    Ok(digest(format!("{:?}", (versions, gpus, group.describe_topology(), settings, max_blocks)).as_bytes()))
}
