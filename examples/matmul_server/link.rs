//! One connection, as either side sees it, and the ways to make one.

use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

use warpring::{Channel, Error, Header};

use crate::common::{Outcome, TIMEOUT};
use crate::cpu_ring::CpuRing;
use crate::engine::Engine;
use crate::protocol::{Frame, ring_spec};
use crate::tcp::Tcp;

/// Longer than a warm request, so that neither side falls asleep during one.
pub const POLL_FOR: Duration = Duration::from_millis(1);
/// Too short for the library to go to sleep in.
const WAKEFUL_WAIT: Duration = Duration::from_micros(40);

/// Every wait for the peer is on the calling thread, never on the engine, which others need.
pub trait Link<E: Engine> {
    /// Waits for the next message and describes it. `None` once the peer has closed the connection.
    fn next(&mut self, timeout: Duration) -> Outcome<Option<Frame>>;
    /// Queues the move of that message's matrix into `to`. Call `settle` or `send` before `next`.
    fn take(&mut self, frame: Frame, to: &mut E::Buffer, start: usize) -> Outcome;
    /// Waits until what was taken is in its buffer.
    fn settle(&mut self) -> Outcome;
    /// Sends part of `from`, as the engine's queued work will leave it.
    fn send(&mut self, frame: Frame, from: &E::Buffer, start: usize) -> Outcome;
    /// Makes sure that what was sent outlives this side.
    fn hang_up(&mut self) -> Outcome;

    fn expect(&mut self) -> Outcome<Frame> {
        Ok(self.next(TIMEOUT)?.ok_or("the peer left in the middle of a request")?)
    }
}

/// A ring's `next`, given its `peek`. The library alone would sleep after 50 µs, which is less than a large matmul.
pub fn poll_ring(
    timeout: Duration,
    mut peek: impl FnMut(Duration) -> warpring::Result<Header>,
) -> Outcome<Option<Frame>> {
    let started = Instant::now();
    loop {
        let is_polling = started.elapsed() < POLL_FOR;
        match peek(if is_polling { WAKEFUL_WAIT } else { timeout }) {
            Ok(header) => return Ok(Some(Frame::from_header(&header))),
            Err(Error::TimedOut { .. }) if is_polling => {}
            Err(Error::Closed { .. }) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Route {
    Ring,
    /// The client drives its ends from the CPU, wherever its buffers are.
    RingWithCopies,
    Tcp,
    /// Both sides poll their sockets for as long as they would poll a ring.
    TcpPolling,
}

/// Where a server listens.
#[derive(Clone, clap::Args)]
pub struct Address {
    pub name: String,
    pub port: u16,
    pub polling_port: u16,
}

impl Address {
    pub fn channel(&self) -> Outcome<Channel> {
        Ok(Channel::open(&self.name, ring_spec(), TIMEOUT)?)
    }

    pub fn connect<E: Engine>(&self, engine: &E, route: Route) -> Outcome<Box<dyn Link<E>>> {
        let socket = |port| TcpStream::connect((Ipv4Addr::LOCALHOST, port));
        Ok(match route {
            Route::Ring => engine.attach(self.channel()?)?,
            Route::RingWithCopies => Box::new(CpuRing::new(engine.clone(), self.channel()?)?),
            Route::Tcp => Box::new(Tcp::new(engine, socket(self.port)?, Duration::ZERO)?),
            Route::TcpPolling => Box::new(Tcp::new(engine, socket(self.polling_port)?, POLL_FOR)?),
        })
    }
}
