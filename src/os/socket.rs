//! Unix sockets that keep message boundaries, carry descriptors and never block.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self as sys, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr};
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

/// Whether the process that connected, or that listens, runs as this one's user.
pub(crate) fn is_same_user(socket: &Fd) -> bool {
    peer(socket).is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
}

/// Hangs up even if a child that has not reached `exec` still holds a copy.
pub(crate) fn hang_up(socket: &Fd) {
    _ = sys::shutdown(socket.raw(), sys::Shutdown::Both);
}

pub(crate) fn send(socket: &impl AsFd, bytes: &[u8], descriptors: &[&Fd]) -> nix::Result<()> {
    let raw: Vec<RawFd> = descriptors.iter().map(|fd| fd.raw()).collect();
    let rights = [ControlMessage::ScmRights(&raw)];
    let control = if raw.is_empty() { &[][..] } else { &rights };
    let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
    sys::sendmsg::<()>(socket.as_fd().as_raw_fd(), &[IoSlice::new(bytes)], control, flags, None).map(drop)
}

/// Returns the message's whole length, which may exceed `bytes`. Zero is a hang-up.
pub(crate) fn recv(socket: &impl AsFd, bytes: &mut [u8]) -> nix::Result<(usize, Vec<Fd>)> {
    receive(socket, bytes, MsgFlags::empty())
}

/// As `recv`, but the message and its descriptors stay in the socket too.
pub(crate) fn peek(socket: &impl AsFd, bytes: &mut [u8]) -> nix::Result<(usize, Vec<Fd>)> {
    receive(socket, bytes, MsgFlags::MSG_PEEK)
}

/// Drops the next message.
pub(crate) fn discard(socket: &impl AsFd) {
    // A peer that closes with messages unread causes one reset, which comes ahead of what it sent.
    while sys::recv(socket.as_fd().as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT) == Err(Errno::ECONNRESET) {}
}

/// Whether the peer has hung up, even if messages are still unread.
pub(crate) fn is_hung_up(socket: &Fd) -> bool {
    // With no events asked for, only a hang-up or an error counts.
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}

fn receive(socket: &impl AsFd, bytes: &mut [u8], flags: MsgFlags) -> nix::Result<(usize, Vec<Fd>)> {
    // Room for the most that Linux lets one message carry, so that a flood cannot leak any.
    let mut control = vec![0; sys::cmsg_space::<[RawFd; 253]>()];
    let flags = flags | MsgFlags::MSG_CMSG_CLOEXEC | MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_TRUNC;
    Fd::open_many(|| {
        let mut buffers = [IoSliceMut::new(bytes)];
        let message = sys::recvmsg::<()>(socket.as_fd().as_raw_fd(), &mut buffers, Some(&mut control), flags)?;
        let (length, is_cut_short) = (message.bytes, message.flags.contains(MsgFlags::MSG_CTRUNC));
        // SAFETY: the kernel has just opened them for this process.
        let descriptors = descriptors_in(&control).map(|raw| unsafe { OwnedFd::from_raw_fd(raw) }).collect();
        // With that much room, only a full descriptor table cuts the list short.
        if is_cut_short { Err(Errno::EMFILE) } else { Ok((length, descriptors)) }
    })
}

/// Reads a control buffer that was zeroed before the call. nix will not read one that was cut short, which
/// would leak the descriptors that did fit. These sockets ask for no other kind of control message.
fn descriptors_in(control: &[u8]) -> impl Iterator<Item = RawFd> {
    let [length, _, level, kind]: [i32; 4] = bytemuck::pod_read_unaligned(&control[..size_of::<libc::cmsghdr>()]);
    let has_rights = (level, kind) == (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    let listed = control.get(size_of::<libc::cmsghdr>()..length as usize).filter(|_| has_rights).unwrap_or_default();
    listed.as_chunks().0.iter().map(|&raw| RawFd::from_ne_bytes(raw))
}
