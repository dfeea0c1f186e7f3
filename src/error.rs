use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::Header;

/// The result of any call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. `docs/failures.md` says what to do about each.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    /// The peer closed its end. A consumer has by then received everything that was published.
    #[error("{} was closed by {peer}", title.of(ring))]
    #[non_exhaustive]
    Closed {
        ring: String,
        peer: String,
        /// The peer's rank, in a group.
        #[doc(hidden)]
        rank: Option<usize>,
        #[doc(hidden)]
        id: Id,
        #[doc(hidden)]
        title: Title,
    },

    /// The peer exited without closing, or gave up. What it had published in full arrived first.
    #[error("{}: {peer} {how}", title.of(ring))]
    #[non_exhaustive]
    PeerDied {
        ring: String,
        peer: String,
        how: &'static str,
        /// The peer's rank, in a group.
        rank: Option<usize>,
        #[doc(hidden)]
        id: Id,
        #[doc(hidden)]
        title: Title,
    },

    /// A wait outlasted its timeout. The peer, if there is one, is alive.
    #[error("{}: timed out after {timeout:?} {detail}", title.of(ring))]
    #[non_exhaustive]
    TimedOut {
        ring: String,
        timeout: Duration,
        detail: String,
        #[doc(hidden)]
        id: Id,
        #[doc(hidden)]
        title: Title,
    },

    /// Python ended a wait, for a signal or a close. Calls from Rust and C never give it.
    #[doc(hidden)]
    #[error("a call on this end was interrupted")]
    Interrupted,

    /// A `try_` call found no room for the message.
    #[error("the ring is full")]
    Full,

    /// A `try_` call found no whole message.
    #[error("the ring is empty")]
    Empty,

    /// The next message is not the one the receiver asked for.
    #[error("{}: expected {expected}, but the message is {found}", title.of(ring))]
    #[non_exhaustive]
    Mismatch {
        ring: String,
        expected: Box<Header>,
        found: Box<Header>,
        #[doc(hidden)]
        id: Id,
        #[doc(hidden)]
        title: Title,
    },

    /// The ranks of a group called different collectives, or the messages for an [`Assembly`](crate::Assembly) do not
    /// fill it.
    #[error("{}: {detail}", title.of(group))]
    #[non_exhaustive]
    Disagreement {
        group: String,
        detail: String,
        #[doc(hidden)]
        id: Id,
        #[doc(hidden)]
        title: Title,
    },

    /// A live process holds this name.
    #[error("the name `{name}` is in use by a live process")]
    #[non_exhaustive]
    NameInUse { name: String },

    /// The ring's creator turned this process away.
    #[error("`{ring}` refused the connection: {reason}")]
    #[non_exhaustive]
    Refused { ring: String, reason: &'static str },

    /// The two sides were built with different layouts.
    #[error("ring `{ring}` has layout v{found}; this build reads v{expected}")]
    #[non_exhaustive]
    LayoutVersion { ring: String, found: u32, expected: u32 },

    /// The peer sent or stored something that the protocol never does.
    #[error("{}: the peer broke the protocol: {what}", title.of(ring))]
    #[non_exhaustive]
    Corrupt {
        ring: String,
        what: String,
        #[doc(hidden)]
        id: Id,
        #[doc(hidden)]
        title: Title,
    },

    /// An argument that cannot work.
    #[error("{reason}")]
    #[non_exhaustive]
    Invalid { reason: String },

    /// A request past one of the limits in `docs/rings.md`.
    #[error("{what} is {found}, above the limit of {limit}")]
    #[non_exhaustive]
    Limit { what: &'static str, found: u64, limit: u64 },

    /// There is no memory for the ring or the message.
    #[error("{bytes} bytes of {kind} memory are needed, but {reason}")]
    #[non_exhaustive]
    OutOfMemory { bytes: u64, kind: &'static str, reason: String },

    /// The end belongs to the process that this one was forked from.
    #[error("this end was opened before a fork; open a new one in the child")]
    Forked,

    /// The driver, the GPU or the link between two GPUs is missing.
    #[error("no usable GPU: {reason}")]
    #[non_exhaustive]
    NoGpu { reason: String },

    /// The CUDA driver reported an error.
    #[error("{call} failed: {description}")]
    #[non_exhaustive]
    Cuda { call: &'static str, code: u32, description: String },

    /// The operating system reported an error.
    #[error("cannot {action}: {cause}{}", advice_on(cause))]
    #[non_exhaustive]
    Os { action: String, cause: Arc<std::io::Error> },
}

/// Which end or group of this process an error is about. Names cannot say: a listener's rings all have one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Id(u64);

impl Id {
    /// For an error that no failure on a GPU can be behind.
    pub(crate) const NONE: Self = Self(0);

    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// How a message names a ring or a group. That of a group has its description.
#[derive(Debug, Clone)]
pub struct Title(Option<Arc<str>>);

impl Title {
    pub(crate) const RING: Self = Self(None);

    pub(crate) fn of_group(description: &str) -> Self {
        Self(Some(description.into()))
    }

    pub(crate) fn of(&self, name: &str) -> String {
        match self.0.as_deref() {
            None => format!("ring `{name}`"),
            Some("") => format!("group `{}`", printable(name)),
            Some(description) => format!("group `{}` ({})", printable(description), printable(name)),
        }
    }
}

/// A user's text, with nothing that a terminal would obey.
pub(crate) fn printable(text: &str) -> String {
    let is_plain = |it: char| "\\'\"".contains(it) || it.is_alphanumeric();
    text.chars().map(|it| if is_plain(it) { it.to_string() } else { it.escape_debug().to_string() }).collect()
}

impl Error {
    pub(crate) fn id(&self) -> Id {
        match *self {
            Self::Closed { id, .. } | Self::PeerDied { id, .. } | Self::TimedOut { id, .. } => id,
            Self::Mismatch { id, .. } | Self::Corrupt { id, .. } | Self::Disagreement { id, .. } => id,
            _ => Id::NONE,
        }
    }

    pub(crate) fn timed_out(ring: &str, timeout: Duration, detail: impl Into<String>) -> Self {
        Self::TimedOut { ring: ring.into(), timeout, detail: detail.into(), id: Id::NONE, title: Title::RING }
    }

    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::Invalid { reason: reason.into() }
    }

    pub(crate) fn corrupt(ring: &str, what: impl ToString) -> Self {
        Self::Corrupt { ring: ring.into(), what: what.to_string(), id: Id::NONE, title: Title::RING }
    }

    pub(crate) fn no_gpu(reason: impl Into<String>) -> Self {
        Self::NoGpu { reason: reason.into() }
    }

    pub(crate) fn os(action: impl ToString, cause: impl Into<std::io::Error>) -> Self {
        Self::Os { action: action.to_string(), cause: Arc::new(cause.into()) }
    }
}

fn advice_on(cause: &std::io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(nix::libc::EMFILE) => "; this process has run out of file descriptors, and `ulimit -n` raises its limit",
        _ => "",
    }
}

/// Says what was being done when a system call failed.
pub(crate) trait During<T> {
    fn during(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> During<T> for Result<T, E> {
    fn during(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::os(action, cause))
    }
}
