//! Unix sockets that keep message boundaries, carry descriptors and never block.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::socket::{self as sys, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr};
use nix::sys::stat::Mode;

use super::{Fd, fork};

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

fn new() -> nix::Result<Fd> {
    Fd::open(|| sys::socket(sys::AddressFamily::Unix, SockType::SeqPacket, FLAGS, None))
}

pub(crate) fn pair() -> nix::Result<(Fd, Fd)> {
    let open = || sys::socketpair(sys::AddressFamily::Unix, SockType::SeqPacket, None, FLAGS);
    let ((), mut ends) = Fd::open_many(|| open().map(|(one, other)| ((), vec![one, other])))?;
    Ok((ends.remove(0), ends.remove(0)))
}

/// A short path to the same file, because a socket's address holds only 107 bytes.
fn shorten(path: &Path) -> nix::Result<(Fd, String)> {
    let handle = Fd::open(|| nix::fcntl::open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()))?;
    let short = format!("/proc/self/fd/{}", handle.raw());
    Ok((handle, short))
}

pub(crate) fn listen(path: &Path) -> std::io::Result<Fd> {
    let socket = new()?;
    if let Ok(address) = UnixAddr::new(path) {
        sys::bind(socket.raw(), &address)?;
    } else {
        let (_folder, short) = shorten(path.parent().unwrap_or(path))?;
        let temporary = format!("{short}/.warpring-{:x}-{}", fork::process_token(), socket.raw());
        sys::bind(socket.raw(), &UnixAddr::new(temporary.as_str())?)?;
        std::fs::rename(temporary, path)?;
    }
    sys::listen(&socket, sys::Backlog::MAXCONN)?;
    Ok(socket)
}

pub(crate) fn connect(path: &Path) -> nix::Result<Fd> {
    let socket = new()?;
    if let Ok(address) = UnixAddr::new(path) {
        sys::connect(socket.raw(), &address)?;
    } else {
        let (_file, short) = shorten(path)?;
        sys::connect(socket.raw(), &UnixAddr::new(short.as_str())?)?;
    }
    Ok(socket)
}

pub(crate) fn accept(listener: &Fd) -> nix::Result<Fd> {
    Fd::open(|| sys::accept4(listener, FLAGS))
}

pub(crate) fn peer(socket: &Fd) -> nix::Result<sys::UnixCredentials> {
    sys::getsockopt(socket, sys::sockopt::PeerCredentials)
}

/// Hangs up even if a child that has not reached `exec` still holds a copy.
pub(crate) fn hang_up(socket: &Fd) {
    _ = sys::shutdown(socket.raw(), sys::Shutdown::Both);
}

pub(crate) fn send(socket: &Fd, bytes: &[u8], descriptors: &[&Fd]) -> nix::Result<()> {
    let raw: Vec<RawFd> = descriptors.iter().map(|fd| fd.raw()).collect();
    let rights = [ControlMessage::ScmRights(&raw)];
    let control = if raw.is_empty() { &[][..] } else { &rights };
    let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
    sys::sendmsg::<()>(socket.raw(), &[IoSlice::new(bytes)], control, flags, None).map(drop)
}

/// Returns the message's whole length, which may exceed `bytes`. Zero is a hang-up.
pub(crate) fn recv(socket: &Fd, bytes: &mut [u8]) -> nix::Result<(usize, Vec<Fd>)> {
    // Room for the most that Linux lets one message carry, so that a flood cannot leak any.
    let mut control = nix::cmsg_space!([RawFd; 253]);
    let flags = MsgFlags::MSG_CMSG_CLOEXEC | MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_TRUNC;
    Fd::open_many(|| {
        let mut buffers = [IoSliceMut::new(bytes)];
        let message = sys::recvmsg::<()>(socket.raw(), &mut buffers, Some(&mut control), flags)?;
        let mut descriptors = Vec::new();
        // With that much room, only a full descriptor table cuts the list short.
        for control in message.cmsgs().map_err(|_| Errno::EMFILE)? {
            if let ControlMessageOwned::ScmRights(received) = control {
                // SAFETY: the kernel has just opened them for this process.
                descriptors.extend(received.into_iter().map(|raw| unsafe { OwnedFd::from_raw_fd(raw) }));
            }
        }
        Ok((message.bytes, descriptors))
    })
}
