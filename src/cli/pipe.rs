//! `send` and `recv`: bytes through a ring, a slot at a time, so memory does not grow with the file.
//! Whichever starts first creates the ring.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};
use nix::unistd::linkat;

use super::values::{self, Memory};
use super::{Outcome, note};
use crate::os::socket;
use crate::rendezvous::Name;
use crate::{Consumer, Error, Header, Producer, RingInfo, RingSpec};

const SLOT_BYTES: usize = 1 << 20;
/// The tag of the empty message that follows the data. The receiver releases it only once its output
/// is complete, so the sender's success means that too.
const END_TAG: u64 = u64::from_le_bytes(*b"pipe end");

#[derive(clap::Args)]
struct Ring {
    /// The ring's name, or a path if it has a `/`
    name: String,
    /// How long to wait for the other side, each time
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = values::seconds)]
    timeout: Duration,
    /// Where the ring lives, if this side starts first
    #[arg(long, value_enum, default_value = "auto")]
    memory: Memory,
}

#[derive(clap::Args)]
pub(super) struct SendArguments {
    #[command(flatten)]
    ring: Ring,
    /// What to send [default: standard input]
    file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(super) struct RecvArguments {
    #[command(flatten)]
    ring: Ring,
    /// Where to write. A file is replaced only once the whole stream has arrived [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Ring {
    fn meet<T>(
        &self,
        create: fn(&str, RingSpec) -> crate::Result<T>,
        open: fn(&str, Duration) -> crate::Result<T>,
    ) -> Outcome<T> {
        let spec = RingSpec::new().slots(8).slot_bytes(SLOT_BYTES);
        // Asked for by name, a GPU must be there whoever creates the ring.
        if self.memory == Memory::Gpu {
            values::gpu_count()?;
        }
        if socket::connect(&Name::resolve(&self.name)?.path).is_err() {
            match create(&self.name, if self.memory.gpus()?.is_ok() { spec.gpu(0) } else { spec }) {
                Err(Error::NameInUse { .. }) => {}
                created => return Ok(created?),
            }
        }
        Ok(open(&self.name, self.timeout)?)
    }

    fn progress(&self, info: &RingInfo, total: Option<u64>) -> Outcome<ProgressBar> {
        if matches!((self.memory, info.gpu_uuid()), (Memory::Host, Some(_)) | (Memory::Gpu, None)) {
            note("--memory has no effect, since the other side has created the ring.");
        }
        note(format_args!("Using {info}."));
        let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
        let template = if total.is_some() {
            "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}"
        } else {
            "{bytes} {bytes_per_sec}"
        };
        bar.set_style(ProgressStyle::with_template(template)?);
        Ok(bar)
    }
}

fn named(path: &Option<PathBuf>) -> Option<&Path> {
    path.as_deref().filter(|path| path.as_os_str() != "-")
}

pub(super) fn send(arguments: &SendArguments) -> Outcome {
    let (ring, path) = (&arguments.ring, named(&arguments.file));
    let unreadable = |error: io::Error| {
        format!("cannot read {}: {error}", path.map_or("standard input".into(), |path| format!("{path:?}")))
    };
    let mut input = path
        .map_or_else(|| io::stdin().as_fd().try_clone_to_owned().map(File::from), File::open)
        .map_err(unreadable)?;
    let about = input.metadata().map_err(unreadable)?;
    if about.is_dir() {
        return Err(unreadable(io::ErrorKind::IsADirectory.into()).into());
    }
    let mut tx = ring.meet(Producer::create, Producer::open)?;
    let mut pump = || -> Outcome {
        let progress = ring.progress(tx.info(), Some(about.len()).filter(|&len| about.is_file() && len > 0))?;
        let mut chunk = vec![0; tx.info().slot_bytes()];
        loop {
            match input.read(&mut chunk) {
                Ok(0) => break,
                Ok(count) => {
                    tx.send_with(&Header::bytes(count), &[&chunk[..count]], ring.timeout)?;
                    progress.inc(count as u64);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(unreadable(error).into()),
            }
        }
        tx.send_with(&Header::bytes(0).with_tag(END_TAG), &[], ring.timeout)?;
        tx.flush(ring.timeout)?;
        progress.finish();
        Ok(())
    };
    match pump() {
        Ok(()) => Ok(tx.close(ring.timeout)?),
        Err(error) => {
            tx.abort();
            Err(error)
        }
    }
}

pub(super) fn recv(arguments: &RecvArguments) -> Outcome {
    let ring = &arguments.ring;
    let mut output = Output::open(named(&arguments.output))?;
    let mut rx = ring.meet(Consumer::create, Consumer::open)?;
    let progress = ring.progress(rx.info(), None)?;
    loop {
        let header = match rx.peek(ring.timeout) {
            Err(Error::Closed { .. }) => return output.finish(),
            header => header?,
        };
        let is_end = header.is_empty() && header.tag() == Some(END_TAG);
        if header.len() > rx.info().slot_bytes() {
            output.write(&rx.recv(ring.timeout)?)?;
        } else {
            let lease = rx.borrow(ring.timeout)?;
            // A slot that stays unreleased tells the sender that its bytes did not get through.
            if let Err(error) = if is_end { output.finish() } else { output.write(&lease) } {
                std::mem::forget(lease);
                return Err(error);
            }
            lease.release()?;
        }
        progress.inc(header.len() as u64);
        if is_end {
            progress.finish();
            return Ok(());
        }
    }
}

/// A regular file is written with no name and gets one at the end, so a cut stream neither passes for
/// a whole one, nor destroys what was there, nor leaves anything behind.
struct Output {
    file: File,
    name: String,
    /// The name that it has on its way, and its destination.
    pending: Option<(PathBuf, PathBuf)>,
}

impl Output {
    fn open(path: Option<&Path>) -> Outcome<Self> {
        let Some(path) = path else {
            return Ok(Self {
                file: io::stdout().as_fd().try_clone_to_owned()?.into(),
                name: "standard output".into(),
                pending: None,
            });
        };
        let name = format!("{path:?}");
        let unwritable = |error: io::Error| format!("cannot write {name}: {error}");
        let existing = match std::fs::metadata(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound || path.as_os_str().as_bytes().ends_with(b"/") => {
                return Err(unwritable(error).into());
            }
            about => about.ok(),
        };
        let is_descriptor =
            ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|start| path.starts_with(start));
        if is_descriptor || existing.as_ref().is_some_and(|about| !about.is_file()) {
            return Ok(Self {
                file: File::options().append(true).open(path).map_err(unwritable)?,
                name,
                pending: None,
            });
        }
        // A link is written through, even if nothing is there yet.
        let follow = |link: &PathBuf| Some(link.with_file_name("").join(std::fs::read_link(link).ok()?));
        let destination = std::iter::successors(Some(path.to_owned()), follow).take(40).last().unwrap_or_default();
        let temporary = destination.with_file_name(format!(".warpring-{:x}.partial", crate::os::fork::process_token()));
        let folder = destination.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        // Some file systems have no nameless files.
        let nameless = File::options().write(true).custom_flags(OFlag::O_TMPFILE.bits()).open(folder);
        let file = nameless.or_else(|_| File::create(&temporary)).map_err(unwritable)?;
        existing.map(|about| file.set_permissions(about.permissions())).transpose().map_err(unwritable)?;
        Ok(Self { file, name, pending: Some((temporary, destination)) })
    }

    fn write(&mut self, bytes: &[u8]) -> Outcome {
        Ok(self.file.write_all(bytes).map_err(|error| format!("cannot write {}: {error}", self.name))?)
    }

    fn finish(&mut self) -> Outcome {
        let Some((temporary, destination)) = &self.pending else { return Ok(()) };
        let place = || -> io::Result<()> {
            if self.file.metadata()?.nlink() == 0 {
                let nameless = PathBuf::from(format!("/proc/self/fd/{}", self.file.as_raw_fd()));
                linkat(AT_FDCWD, &nameless, AT_FDCWD, temporary, AtFlags::AT_SYMLINK_FOLLOW)?;
            }
            std::fs::rename(temporary, destination)
        };
        Ok(place().map_err(|error| format!("cannot write {}: {error}", self.name))?)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        _ = self.pending.take().map(|(temporary, _)| std::fs::remove_file(temporary));
    }
}
