//! From a name to a socket's path, and the lock that says whose it is.

use std::fs::{self, DirBuilder, Permissions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::libc;
use nix::sys::stat::{Mode, fchmod, fstat};
use nix::unistd::geteuid;

use crate::error::During;
use crate::os::{Fd, fork, socket};
use crate::{Error, Result, limits, wait};

const LOCK_SUFFIX: &str = ".warpring-lock";

/// A process that was killed, or whose peer has just left, holds its name for a moment longer.
pub(super) const LINGER: Duration = Duration::from_millis(250);

/// What a user calls a ring, and where its socket is.
#[derive(Debug, Clone)]
pub struct Name {
    pub(crate) text: String,
    pub(crate) path: PathBuf,
}

impl Name {
    pub(crate) fn resolve(text: &str) -> Result<Self> {
        let file = text.rsplit('/').next().unwrap_or(text);
        limits::NAME_BYTES.check(file.len() as u64)?;
        let flaw = match file {
            _ if text.contains('\0') => Some("it contains a NUL byte"),
            _ if text.is_empty() => Some("it is empty"),
            "" | "." | ".." => Some("it names a directory"),
            _ if file.ends_with(LOCK_SUFFIX) => Some("that ending is kept for lock files"),
            _ => None,
        };
        if let Some(flaw) = flaw {
            return Err(Error::invalid(format!("{text:?} cannot be a ring's name: {flaw}")));
        }
        let path = if text.contains('/') { PathBuf::from(text) } else { Self::directory()?.join(text) };
        // The process may change its working directory while it holds the name.
        Ok(Self { text: text.into(), path: std::path::absolute(&path).during(format_args!("resolve {path:?}"))? })
    }

    pub(crate) fn chosen_directory() -> Option<PathBuf> {
        std::env::var_os("WARPRING_DIR").filter(|value| !value.is_empty()).map(PathBuf::from)
    }

    /// Where names without a `/` live.
    pub fn directory() -> Result<PathBuf> {
        let chosen = Self::chosen_directory();
        // Not XDG_RUNTIME_DIR: `su`, cron and schedulers give one user's processes different ones, or stale ones.
        let directory = chosen.clone().unwrap_or_else(|| std::env::temp_dir().join(format!("warpring-{}", geteuid())));
        let action = format!("use {directory:?} for ring names (WARPRING_DIR chooses another directory)");
        DirBuilder::new().recursive(true).mode(0o700).create(&directory).during(&action)?;
        let found = fs::symlink_metadata(&directory).during(&action)?;
        if chosen.is_none() && (found.uid() != geteuid().as_raw() || found.mode() & 0o022 != 0) {
            return Err(Error::os(action, std::io::Error::other("another user owns it or can write to it")));
        }
        Ok(directory)
    }

    pub(crate) fn lock_path(&self) -> PathBuf {
        let file = self.path.file_name().unwrap_or_default().to_string_lossy();
        self.path.with_file_name(format!(".{file}{LOCK_SUFFIX}"))
    }
}

/// A name that this process holds. The lock dies with the process, so a stale name never blocks.
pub(crate) struct Claim {
    name: Name,
    lock: Fd,
}

impl Claim {
    pub fn take(name: Name) -> Result<Self> {
        let attempt = || try_lock(&name.lock_path()).during(format_args!("lock the name {:?}", name.path));
        let Some(lock) = wait::poll_until(LINGER, attempt)? else { return Err(Error::NameInUse { name: name.text }) };
        // A killed holder's note is still in it.
        _ = nix::unistd::ftruncate(&lock, 0);
        let claim = Self { name, lock };
        claim.remove_socket()?;
        claim.sweep_folder();
        Ok(claim)
    }

    /// Removes what killed holders left beside this name. Groups and queues have random names, which nobody takes again.
    fn sweep_folder(&self) {
        static LAST_SWEPT: AtomicU64 = AtomicU64::new(0);
        let Some(folder) = self.name.path.parent() else { return };
        let this = BuildHasherDefault::<DefaultHasher>::new().hash_one((fork::process_token(), folder));
        if LAST_SWEPT.swap(this, Relaxed) == this {
            return;
        }
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let file = entry.file_name();
            let text = file.to_str().and_then(|file| file.strip_prefix('.')?.strip_suffix(LOCK_SUFFIX));
            let Some(text) = text.filter(|text| !["", ".", ".."].contains(text)) else { continue };
            if let Ok(Some(lock)) = try_lock(&entry.path()) {
                drop(Self { name: Name { text: text.into(), path: folder.join(text) }, lock });
            }
        }
    }

    pub fn listen(&self, any_user: bool) -> Result<Fd> {
        let action = format!("listen at {:?}", self.name.path);
        let socket = socket::listen(&self.name.path).during(&action)?;
        fs::set_permissions(&self.name.path, Permissions::from_mode(if any_user { 0o666 } else { 0o600 }))
            .during(action)?;
        Ok(socket)
    }

    /// Says which descriptor holds the host page, so that `inspect` can read a stopped process's ring.
    pub fn record_page(&self, file: &Fd) {
        _ = nix::unistd::write(&self.lock, file.raw().to_string().as_bytes());
    }

    /// Never anything but a socket that nobody serves: a path may point at the user's own file.
    fn remove_socket(&self) -> Result<()> {
        let path = &self.name.path;
        match fs::symlink_metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Ok(found) if !found.file_type().is_socket() => {
                Err(Error::invalid(format!("{path:?} cannot be a ring's name: a file that is not a socket is there")))
            }
            _ if matches!(socket::connect(path), Ok(_) | Err(Errno::EPROTOTYPE)) => {
                Err(Error::NameInUse { name: self.name.text.clone() })
            }
            _ => fs::remove_file(path).during(format_args!("remove the stale socket {path:?}")),
        }
    }
}

/// `None` means that it may work later.
fn try_lock(path: &Path) -> std::io::Result<Option<Fd>> {
    // Whoever may use the folder can then tell a dead holder from a live one.
    let readable = Mode::from_bits_truncate(0o644);
    let open = |access| open_lock(path, access, readable);
    let (lock, is_another_user_s) = match open(OFlag::O_RDWR | OFlag::O_CREAT) {
        Err(Errno::EACCES) => (open(OFlag::O_RDONLY).map_err(|_| Errno::EACCES)?, true),
        opened => (opened?, false),
    };
    if !locks_the_file_at(path, &lock, libc::LOCK_EX)? {
        return Ok(None);
    }
    if is_another_user_s {
        let explain =
            |error| std::io::Error::other(format!("another user's dead process left {path:?} there: {error}"));
        fs::remove_file(path).map_err(explain)?;
        return try_lock(path);
    }
    // The umask may have taken some away.
    _ = fchmod(&lock, readable);
    Ok(Some(lock))
}

fn open_lock(path: &Path, access: OFlag, mode: Mode) -> nix::Result<Fd> {
    Fd::open(|| nix::fcntl::open(path, access | OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK, mode))
}

fn locks_the_file_at(path: &Path, lock: &Fd, kind: libc::c_int) -> nix::Result<bool> {
    // SAFETY: it takes no pointers.
    match Errno::result(unsafe { libc::flock(lock.raw(), kind | libc::LOCK_NB) }) {
        Err(Errno::EWOULDBLOCK) => return Ok(false),
        locked => locked?,
    };
    // The last holder may have unlinked the file between our open and our lock.
    let ours = fstat(lock)?;
    Ok(fs::metadata(path).is_ok_and(|there| (there.dev(), there.ino()) == (ours.st_dev, ours.st_ino)))
}

/// A name's lock file, which this user's processes hold together. The last removes it, or else a later sweep does.
pub(crate) struct SharedFile {
    path: PathBuf,
    pub file: Fd,
}

impl SharedFile {
    pub fn open(name: &Name) -> Result<Self> {
        let path = name.lock_path();
        let attempt = || {
            let file = open_lock(&path, OFlag::O_RDWR | OFlag::O_CREAT, Mode::S_IRUSR | Mode::S_IWUSR)?;
            locks_the_file_at(&path, &file, libc::LOCK_SH).map(|is_locked| is_locked.then_some(file))
        };
        let file = wait::poll_until(LINGER, || attempt().during(format_args!("open {path:?}")))?;
        Ok(Self { file: file.ok_or_else(|| Error::NameInUse { name: name.text.clone() })?, path })
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        if locks_the_file_at(&self.path, &self.file, libc::LOCK_EX) == Ok(true) {
            _ = fs::remove_file(&self.path);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        _ = self.remove_socket();
        _ = fs::remove_file(self.name.lock_path());
    }
}
