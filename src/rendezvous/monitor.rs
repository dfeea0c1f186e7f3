//! One thread for the process, which accepts peers, sees hang-ups and enforces the deadlines of
//! parked streams. It never blocks on a peer, makes no CUDA call and writes only host pages.

use std::collections::HashMap;
use std::os::fd::{AsFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use nix::libc;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use crate::Result;
use crate::error::During;
use crate::os::fork::PerProcess;
use crate::os::{Fd, lock, socket, spawn};

pub(crate) trait Watcher: Send + 'static {
    /// One of its descriptors may be readable. The event can be stale.
    fn on_event(&mut self, fd: RawFd);
}

type Handler = Arc<dyn Fn(RawFd) + Send + Sync>;

struct Monitor {
    epoll: Fd,
    handlers: Mutex<HashMap<u32, Handler>>,
}

impl Monitor {
    fn get() -> Result<Arc<Self>> {
        static RUNNING: PerProcess<Mutex<Option<Arc<Monitor>>>> = PerProcess::new();
        let mut running = lock(RUNNING.get());
        if let Some(monitor) = &*running {
            return Ok(monitor.clone());
        }
        let epoll =
            Fd::open(|| Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map(|epoll| epoll.0)).during("create an epoll")?;
        let monitor = Arc::new(Self { epoll, handlers: Mutex::default() });
        let shared = monitor.clone();
        spawn("warpring", move || shared.run())?;
        Ok(running.insert(monitor).clone())
    }

    fn run(&self) {
        let mut events = [EpollEvent::empty(); 64];
        loop {
            // SAFETY: an `EpollEvent` is an `epoll_event`, and there is room for that many.
            let count = unsafe { libc::epoll_wait(self.epoll.raw(), events.as_mut_ptr().cast(), 64, -1) };
            for event in &events[..count.max(0) as usize] {
                let handler = lock(&self.handlers).get(&((event.data() >> 32) as u32)).cloned();
                handler.inspect(|handler| handler(event.data() as RawFd));
            }
        }
    }

    fn control(&self, operation: i32, fd: &Fd, mut event: EpollEvent) -> nix::Result<()> {
        // SAFETY: an `EpollEvent` is an `epoll_event`, and it outlives the call.
        let result = unsafe { libc::epoll_ctl(self.epoll.raw(), operation, fd.raw(), (&raw mut event).cast()) };
        nix::errno::Errno::result(result).map(drop)
    }
}

/// Lets a watcher add descriptors.
#[derive(Clone)]
pub(crate) struct Token {
    monitor: Arc<Monitor>,
    id: u32,
}

impl Token {
    pub fn watch(&self, fd: Fd) -> Result<Watched> {
        self.add(fd, EpollFlags::EPOLLIN)
    }

    /// One event for each arrival, so that a caller who cannot be accepted does not spin the thread.
    pub fn watch_edges(&self, fd: Fd) -> Result<Watched> {
        self.add(fd, EpollFlags::EPOLLIN | EpollFlags::EPOLLET)
    }

    fn add(&self, fd: Fd, flags: EpollFlags) -> Result<Watched> {
        let event = EpollEvent::new(flags, u64::from(self.id) << 32 | fd.raw() as u64);
        self.monitor.control(libc::EPOLL_CTL_ADD, &fd, event).during("watch a descriptor")?;
        Ok(Watched { fd: Some(fd), monitor: self.monitor.clone() })
    }
}

/// A descriptor in the monitor's care. Dropping a socket hangs it up.
pub(crate) struct Watched {
    fd: Option<Fd>,
    monitor: Arc<Monitor>,
}

impl Watched {
    pub fn into_inner(mut self) -> Fd {
        self.release().expect("only this and `drop` take it")
    }

    fn release(&mut self) -> Option<Fd> {
        self.fd.take().inspect(|fd| _ = self.monitor.control(libc::EPOLL_CTL_DEL, fd, EpollEvent::empty()))
    }
}

impl std::ops::Deref for Watched {
    type Target = Fd;

    fn deref(&self) -> &Fd {
        self.fd.as_ref().expect("only `into_inner` and `drop` take it")
    }
}

impl AsFd for Watched {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.release().inspect(socket::hang_up);
    }
}

/// Owns a watcher. It is dropped on the thread that stops it, never on the monitor's.
pub(crate) struct Watch<T> {
    token: Token,
    watcher: Arc<Mutex<Option<T>>>,
}

impl<T: Watcher> Watch<T> {
    pub fn start(build: impl FnOnce(&Token) -> Result<T>) -> Result<Self> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let token = Token { monitor: Monitor::get()?, id: NEXT_ID.fetch_add(1, Relaxed) };
        let watch = Self { token, watcher: Arc::new(Mutex::new(None::<T>)) };
        let shared = watch.watcher.clone();
        let handler = move |fd| lock(&shared).iter_mut().for_each(|watcher| watcher.on_event(fd));
        lock(&watch.token.monitor.handlers).insert(watch.token.id, Arc::new(handler));
        // An event that comes early waits for this lock.
        let mut watcher = lock(&watch.watcher);
        *watcher = Some(build(&watch.token)?);
        drop(watcher);
        Ok(watch)
    }
}

impl<T> Watch<T> {
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> Option<R> {
        lock(&self.watcher).as_mut().map(action)
    }

    pub fn stop(&self) {
        let watcher = lock(&self.watcher).take();
        drop(watcher);
        lock(&self.token.monitor.handlers).remove(&self.token.id);
    }
}

impl<T> Drop for Watch<T> {
    fn drop(&mut self) {
        self.stop();
    }
}
