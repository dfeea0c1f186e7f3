//! The same messages over a socket, for comparison: one write for each, and one read if it has all come.

use std::io::{self, IoSlice, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};

use crate::common::{Outcome, TIMEOUT};
use crate::engine::Engine;
use crate::link::Link;
use crate::protocol::{Frame, MESSAGE_FLOATS};

const FRAME_BYTES: usize = size_of::<Frame>();
const FRAME_FLOATS: usize = FRAME_BYTES / 4;

pub struct Tcp<E: Engine> {
    engine: E,
    socket: TcpStream,
    poll_for: Duration,
    read_timeout: Duration,
    outbox: E::Staging,
    /// The current message, then whatever has come of later ones.
    inbox: E::Staging,
    message_bytes: usize,
    filled_bytes: usize,
}

impl<E: Engine> Tcp<E> {
    pub fn new(engine: &E, socket: TcpStream, poll_for: Duration) -> Outcome<Self> {
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        Ok(Self {
            engine: engine.clone(),
            socket,
            poll_for,
            read_timeout: Duration::MAX,
            outbox: engine.staging(MESSAGE_FLOATS)?,
            inbox: engine.staging(FRAME_FLOATS + MESSAGE_FLOATS)?,
            message_bytes: 0,
            filled_bytes: 0,
        })
    }

    /// Reads until the inbox holds `bytes`. False if the peer closes first.
    fn fill(&mut self, bytes: usize) -> Outcome<bool> {
        let started = Instant::now();
        while self.filled_bytes < bytes {
            let room = &mut bytemuck::cast_slice_mut(self.inbox.as_mut())[self.filled_bytes..];
            let is_polling = started.elapsed() < self.poll_for;
            let flags = if is_polling { MsgFlags::MSG_DONTWAIT } else { MsgFlags::empty() };
            match recv(self.socket.as_raw_fd(), room, flags) {
                Ok(0) => return Ok(false),
                Ok(read) => self.filled_bytes += read,
                Err(Errno::EINTR) => {}
                // As a ring does, so that a peer on the same core can run.
                Err(Errno::EAGAIN) if is_polling => std::thread::yield_now(),
                Err(Errno::EAGAIN) => return Err(format!("the peer was silent for {:?}", self.read_timeout).into()),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(true)
    }
}

impl<E: Engine> Link<E> for Tcp<E> {
    fn next(&mut self, timeout: Duration) -> Outcome<Option<Frame>> {
        if std::mem::replace(&mut self.read_timeout, timeout) != timeout {
            self.socket.set_read_timeout(Some(timeout).filter(|&timeout| timeout != Duration::MAX))?;
        }
        let inbox: &mut [u8] = bytemuck::cast_slice_mut(self.inbox.as_mut());
        inbox.copy_within(self.message_bytes..self.filled_bytes, 0);
        self.filled_bytes -= std::mem::take(&mut self.message_bytes);
        if !self.fill(FRAME_BYTES)? {
            return Ok(None);
        }
        let frame: Frame = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&self.inbox.as_mut()[..FRAME_FLOATS]));
        // A matrix that is too long stays unread, for the caller to refuse.
        let bytes = 4 * frame.range_from(FRAME_FLOATS).end;
        if !self.fill(bytes)? {
            return Err("the peer left in the middle of a message".into());
        }
        self.message_bytes = bytes;
        Ok(Some(frame))
    }

    fn take(&mut self, frame: Frame, to: &mut E::Buffer, start: usize) -> Outcome {
        self.engine.upload(&self.inbox.as_mut()[frame.range_from(FRAME_FLOATS)], to, start)
    }

    fn settle(&mut self) -> Outcome {
        self.engine.wait()
    }

    fn send(&mut self, frame: Frame, from: &E::Buffer, start: usize) -> Outcome {
        let range = frame.range_from(start);
        let matrix = match E::on_host(from) {
            Some(floats) => &floats[range],
            None => {
                let outbox = &mut self.outbox.as_mut()[..range.len()];
                self.engine.download(from, range, outbox)?;
                outbox
            }
        };
        let mut parts = &mut [IoSlice::new(bytemuck::bytes_of(&frame)), IoSlice::new(bytemuck::cast_slice(matrix))][..];
        while !parts.is_empty() {
            match self.socket.write_vectored(parts) {
                Ok(written) => IoSlice::advance_slices(&mut parts, written),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn hang_up(&mut self) -> Outcome {
        // Closing with bytes unread would reset the connection, and the peer might lose the last message.
        self.socket.shutdown(Shutdown::Write)?;
        self.socket.set_read_timeout(Some(TIMEOUT))?;
        io::copy(&mut Read::by_ref(&mut self.socket), &mut io::sink())?;
        Ok(())
    }
}
