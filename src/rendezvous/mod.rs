//! Meeting by name and noticing a peer's end. A name is a Unix socket; the handshake passes the
//! ring's descriptors over it, and the connection then stays open so that its hang-up tells of death.

mod acceptor;
mod attachment;
mod connection;
mod connector;
mod creator;
mod handshake;
mod lending;
mod monitor;
mod name;

pub(crate) use acceptor::{Acceptor, Request};
pub(crate) use attachment::{Attachment, Shared};
pub(crate) use connection::{Connection, ConnectionEvent, ConnectionListener, Subscription};
pub(crate) use connector::{Connector, HangUp, open};
pub(crate) use creator::create;
pub(crate) use handshake::{HandshakeMessage, Received, Refusal, Role};
pub(crate) use lending::lend;
pub(crate) use monitor::{Watch, Watched, Watcher};
pub use name::Name;
pub(crate) use name::{Claim, SharedFile};
