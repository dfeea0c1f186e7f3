//! The server: a thread for each client, one cache and one engine.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::{self, Scope};
use std::time::Duration;

use warpring::{Error, Listener};

use crate::cache::{Cache, Counts, Limits};
use crate::common::Outcome;
use crate::engine::Engine;
use crate::link::{Address, Link, POLL_FOR};
use crate::protocol::{Dims, Frame, Kind, MESSAGE_FLOATS, ring_spec};
use crate::tcp::Tcp;

/// How often the thread that waits for ring clients looks for TCP clients, and for the end.
const ADMIT_EVERY: Duration = Duration::from_millis(10);

pub struct Server<E: Engine> {
    pub engine: E,
    pub cache: Mutex<Cache<E::Buffer>>,
    /// Spoils one value of each product, to show that clients notice.
    pub injects_fault: bool,
}

/// Stops the admitting thread, also during a panic.
struct CloseOnDrop<'a>(&'a AtomicBool);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl<E: Engine> Server<E> {
    pub fn new(engine: &E, limits: Limits) -> Self {
        Self { engine: engine.clone(), cache: Mutex::new(Cache::new(limits)), injects_fault: false }
    }

    pub fn counts(&self) -> Counts {
        self.cache.lock().unwrap().counts
    }

    /// Admits clients while `work` runs, and returns once the last has left.
    pub fn serve_during(&self, work: impl FnOnce(&Address) -> Outcome) -> Outcome {
        let name = format!("matmul-{}", std::process::id());
        let mut rings = Listener::bind(&name, ring_spec())?;
        let ((sleeping, port), (polling, polling_port)) = (listen_on_loopback()?, listen_on_loopback()?);
        let is_closed = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_closed.load(Relaxed) {
                    match rings.accept(ADMIT_EVERY) {
                        Ok(channel) => self.start(scope, || self.engine.attach(channel)),
                        Err(Error::TimedOut { .. }) => {}
                        Err(error) => println!("    server: turned a client away: {error}"),
                    }
                    self.admit_socket(scope, &sleeping, Duration::ZERO);
                    self.admit_socket(scope, &polling, POLL_FOR);
                }
            });
            let _close = CloseOnDrop(&is_closed);
            work(&Address { name, port, polling_port })
        })
    }

    fn admit_socket<'s>(&'s self, scope: &'s Scope<'s, '_>, listener: &TcpListener, poll_for: Duration) {
        match listener.accept() {
            Ok((socket, _)) => self.start(scope, move || Ok(Box::new(Tcp::new(&self.engine, socket, poll_for)?))),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => println!("    server: turned a client away: {error}"),
        }
    }

    fn start<'s>(&'s self, scope: &'s Scope<'s, '_>, link: impl FnOnce() -> Outcome<Box<dyn Link<E>>> + Send + 's) {
        scope.spawn(|| {
            if let Err(error) = link().and_then(|mut link| self.serve(&mut *link)) {
                println!("    server: dropped a client: {error}");
            }
        });
    }

    fn serve(&self, link: &mut dyn Link<E>) -> Outcome {
        let mut activations = self.engine.buffer(MESSAGE_FLOATS)?;
        let mut product = self.engine.buffer(MESSAGE_FLOATS)?;
        while let Some(request) = link.next(Duration::MAX)? {
            let reply = self.answer(link, request, &mut activations, &mut product)?;
            link.send(reply, &product, 0)?;
            if matches!(reply.kind(), Some(Kind::BadDimensions | Kind::Malformed)) {
                return link.hang_up();
            }
        }
        Ok(())
    }

    fn answer(
        &self,
        link: &mut dyn Link<E>,
        request: Frame,
        activations: &mut E::Buffer,
        product: &mut E::Buffer,
    ) -> Outcome<Frame> {
        let Some(kind @ (Kind::Multiply | Kind::Store | Kind::Plain)) = request.kind() else {
            return Ok(Frame::empty(Kind::Malformed));
        };
        let dims @ Dims { m, k, n } = request.dims();
        if !dims.are_valid() {
            return Ok(Frame::empty(Kind::BadDimensions));
        }
        link.take(request, activations, 0)?;
        let weight = match kind {
            Kind::Multiply => self.cache.lock().unwrap().get(request.key, [k, n]).ok_or(Kind::NeedWeight),
            _ => self.receive_weight(link, dims)?.ok_or(Kind::Malformed),
        };
        let weight = match weight {
            Ok(weight) => weight,
            Err(reason) => return Ok(Frame::empty(reason)),
        };
        if kind == Kind::Store {
            self.cache.lock().unwrap().insert(request.key, [k, n], weight.clone());
        }
        self.engine.multiply(dims, activations, &weight, product)?;
        if self.injects_fault {
            self.engine.upload(&[0.0], product, m * n - 1)?;
        }
        Ok(Frame::matrix(Kind::Product, m, n))
    }

    /// `None` if something else comes in the place of a piece.
    fn receive_weight(&self, link: &mut dyn Link<E>, dims: Dims) -> Outcome<Option<Arc<E::Buffer>>> {
        let mut weight = self.engine.buffer(dims.k * dims.n)?;
        for (piece, start) in dims.weight_pieces() {
            link.settle()?;
            if link.expect()? != piece {
                return Ok(None);
            }
            link.take(piece, &mut weight, start)?;
        }
        // Others may use this weight, so a failed receive must come to light before it is cached.
        link.settle()?;
        Ok(Some(Arc::new(weight)))
    }
}

fn listen_on_loopback() -> Outcome<(TcpListener, u16)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    listener.set_nonblocking(true)?;
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}
