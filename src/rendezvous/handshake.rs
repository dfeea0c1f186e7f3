//! The handshake's messages. Each starts with the magic and the layout version, in every version.

use bytemuck::{Pod, Zeroable};
use nix::errno::Errno;

use crate::layout::{Description, End, LAYOUT_VERSION, Origin};
use crate::memory::Offer;
use crate::os::{Fd, socket};
use crate::{Error, Result, limits};

const MAGIC: [u8; 8] = *b"warpring";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Frame {
    magic: [u8; 8],
    version: u32,
    kind: u32,
    value: u64,
    description: Description,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Producer,
    Consumer,
    Observer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refusal {
    Garbled,
    OtherUser,
    HasProducer,
    HasConsumer,
    SeatsFull,
    ClientsFull,
    IsRing,
    IsListener,
    SetUpFailed,
    HasPeer,
}

impl Refusal {
    pub const IS_LISTENER: &str = "it serves channels; open it as a `Channel`";
    const ALL: [Self; 10] = {
        use Refusal::*;
        [Garbled, OtherUser, HasProducer, HasConsumer, SeatsFull, ClientsFull, IsRing, IsListener, SetUpFailed, HasPeer]
    };

    /// Whether it may come of a peer whose death has not been seen yet.
    pub fn may_pass(self) -> bool {
        matches!(self, Self::HasProducer | Self::HasConsumer | Self::SeatsFull | Self::ClientsFull | Self::HasPeer)
    }

    pub fn error(self, ring: &str) -> Error {
        let full = |limit: limits::Limit| Error::Limit { what: limit.what, found: limit.most + 1, limit: limit.most };
        let reason = match self {
            Self::SeatsFull => return full(limits::CONSUMERS),
            Self::ClientsFull => return full(limits::CLIENTS),
            Self::Garbled => "it did not understand the request",
            Self::OtherUser => "it belongs to another user, who can admit others with `allow_other_users`",
            Self::HasProducer => "it has its producer already",
            Self::HasConsumer => "it has its consumer already; only a broadcast ring takes more",
            Self::IsRing => "it is a single ring; open it as a `Producer` or a `Consumer`",
            Self::IsListener => Self::IS_LISTENER,
            Self::SetUpFailed => "it could not map this client's ring, or make its own; its log has the cause",
            Self::HasPeer => "another process has joined as this rank",
        };
        Error::Refused { ring: ring.into(), reason }
    }
}

/// A ring is opened with `Look`, `Offer`, `Claim`, `Granted`: a caller that cannot map it never
/// claims it, so it harms nobody. A channel is opened with `Connect`, `Accept`. A connection starts
/// with a `Greeting` each way, and then carries `Region` and `Ring`.
pub(crate) enum HandshakeMessage<O = Offer, F = Fd> {
    Look(Role),
    Offer(O),
    Claim(Role),
    Granted(End),
    Refused(Refusal),
    /// The ring on which the client receives.
    Connect(O),
    /// The ring on which the server receives, the socket that watches it, the listener's `WakeFd`, and whether the
    /// two rings swap their gating rows.
    Accept(O, F, F, bool),
    Greeting(u64),
    Region {
        purpose: u64,
        origin: Origin,
        bytes: u64,
        file: F,
    },
    Ring {
        purpose: u64,
        offer: O,
    },
    /// A region of a pool, which any ring's producer may send once it is attached.
    Lend {
        id: u64,
        origin: Origin,
        bytes: u64,
        file: F,
    },
    Recall(u64),
    /// What wakes the sender's event loop. Either end of a ring may send it once it is attached.
    Event(F),
}

impl HandshakeMessage<&Offer, &Fd> {
    pub fn send(&self, socket: &Fd) -> nix::Result<()> {
        let (kind, value, offer, mut files) = match *self {
            Self::Look(role) => (1, role as u64, None, vec![]),
            Self::Offer(offer) => (2, 0, Some(offer), vec![]),
            Self::Claim(role) => (3, role as u64, None, vec![]),
            Self::Granted(end) => (4, end.0.into(), None, vec![]),
            Self::Refused(refusal) => (5, refusal as u64, None, vec![]),
            Self::Connect(offer) => (6, 0, Some(offer), vec![]),
            Self::Accept(offer, link, wake_fd, swaps_rows) => (7, swaps_rows.into(), Some(offer), vec![link, wake_fd]),
            Self::Greeting(greeting) => (9, greeting, None, vec![]),
            Self::Region { purpose, file, .. } => (10, purpose, None, vec![file]),
            Self::Ring { purpose, offer } => (11, purpose, Some(offer), vec![]),
            Self::Lend { id, file, .. } => (12, id, None, vec![file]),
            Self::Recall(id) => (13, id, None, vec![]),
            Self::Event(event) => (14, 0, None, vec![event]),
        };
        files.extend(offer.into_iter().flat_map(|offer| [&offer.file].into_iter().chain(&offer.gpu_file)));
        let description = match *self {
            // A region is described as a body of one slot.
            Self::Region { origin, bytes, .. } | Self::Lend { origin, bytes, .. } => {
                Description { slot_bytes: bytes, body: origin, ..Description::zeroed() }
            }
            _ => offer.map_or(Description::zeroed(), |offer| offer.description),
        };
        let frame = Frame { magic: MAGIC, version: LAYOUT_VERSION, kind, value, description };
        socket::send(socket, bytemuck::bytes_of(&frame), &files)
    }
}

#[expect(clippy::large_enum_variant, reason = "it is only returned, once for each message")]
pub(crate) enum Received {
    Message(HandshakeMessage),
    Nothing,
    HangUp,
}

impl HandshakeMessage {
    pub fn recv(socket: &Fd, ring: &str) -> Result<Received> {
        Self::read(ring, |bytes| socket::recv(socket, bytes))
    }

    /// As `recv`, but the message also stays in the socket, whether or not it could be read.
    pub fn peek(socket: &Fd, ring: &str) -> Result<Received> {
        Self::read(ring, |bytes| socket::peek(socket, bytes))
    }

    fn read(ring: &str, receive: impl Fn(&mut [u8]) -> nix::Result<(usize, Vec<Fd>)>) -> Result<Received> {
        let mut bytes = [0; limits::HANDSHAKE_BYTES.most as usize];
        // A peer that closes with our request unread causes one reset, and its answer comes after it.
        let received = match receive(&mut bytes) {
            Err(Errno::ECONNRESET) => receive(&mut bytes),
            received => received,
        };
        match received {
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(Received::Nothing),
            Ok((0, _)) => Ok(Received::HangUp),
            Err(errno) => Err(Error::os("receive a handshake", errno)),
            Ok((length, files)) => {
                limits::HANDSHAKE_BYTES.check(length as u64)?;
                Self::decode(&bytes[..length], files, ring).map(Received::Message)
            }
        }
    }

    pub fn decode(bytes: &[u8], files: Vec<Fd>, ring: &str) -> Result<Self> {
        let garbled = || Error::corrupt(ring, "a handshake that is not warpring's");
        let version = bytes.strip_prefix(&MAGIC).and_then(|rest| rest.first_chunk()).ok_or_else(garbled)?;
        match u32::from_ne_bytes(*version) {
            LAYOUT_VERSION => {}
            found => return Err(Error::LayoutVersion { ring: ring.into(), found, expected: LAYOUT_VERSION }),
        }
        let frame: Frame = bytemuck::try_pod_read_unaligned(bytes).map_err(|_| garbled())?;
        let mut files = files.into_iter();
        let offer = |files: &mut std::vec::IntoIter<Fd>| {
            Some(Offer { description: frame.description, file: files.next()?, gpu_file: files.next() })
        };
        let index = frame.value as usize;
        let role = [Role::Producer, Role::Consumer, Role::Observer].get(index).copied();
        let Description { slot_bytes: bytes, body: origin, .. } = frame.description;
        let message = match frame.kind {
            1 => role.map(Self::Look),
            2 => offer(&mut files).map(Self::Offer),
            3 => role.map(Self::Claim),
            4 => (frame.value <= limits::CONSUMERS.most).then_some(Self::Granted(End(frame.value as u32))),
            5 => Refusal::ALL.get(index).copied().map(Self::Refused),
            6 => offer(&mut files).map(Self::Connect),
            7 => (files.next().zip(files.next()).zip(offer(&mut files)))
                .map(|((link, wake_fd), offer)| Self::Accept(offer, link, wake_fd, frame.value != 0)),
            9 => Some(Self::Greeting(frame.value)),
            10 => files.next().map(|file| Self::Region { purpose: frame.value, origin, bytes, file }),
            11 => offer(&mut files).map(|offer| Self::Ring { purpose: frame.value, offer }),
            12 => files.next().map(|file| Self::Lend { id: frame.value, origin, bytes, file }),
            13 => Some(Self::Recall(frame.value)),
            14 => files.next().map(Self::Event),
            _ => None,
        };
        message.ok_or_else(garbled)
    }
}
