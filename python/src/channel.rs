//! Channels and listeners. Each gives Python a sender and a receiver on one device.

use std::os::fd::RawFd;
use std::time::Duration;

use pyo3::prelude::*;
use warpring::{Channel, Event};

use crate::arguments::{Place, Spec, Timeout, spec_of};
use crate::errors::Outcome;
use crate::exceptions::Error;
use crate::guarded::{Guarded, waiting};
use crate::readiness::Watched;
use crate::receiver::Receiver;
use crate::sender::Sender;

pub type Ends = (Sender, Receiver);

fn place_of(spec: &Spec) -> Outcome<Place> {
    Place::new(Some(spec.2.map_or(-1, |ordinal| ordinal as i32)))
}

pub fn ends_of(channel: Channel, place: Place) -> Outcome<Ends> {
    let (producer, consumer) = channel.split();
    Ok((Sender::new(producer, place)?, Receiver::new(consumer, place)?))
}

#[pyfunction]
pub fn open_channel(py: Python, name: &str, spec: Spec, timeout: Timeout) -> Outcome<Ends> {
    waiting(py, &false.into(), || {
        let place = place_of(&spec)?;
        ends_of(Channel::open(name, spec_of(spec)?, timeout.on_cpu())?, place)
    })
}

impl Watched for warpring::Listener {
    fn readiness(&mut self) -> warpring::Result<warpring::Readiness> {
        self.readiness()
    }

    fn refresh(&mut self) {
        _ = self.is_ready();
    }
}

#[pyclass(frozen, module = "warpring._native")]
pub struct Listener {
    listener: Guarded<warpring::Listener>,
    place: Place,
}

#[pymethods]
impl Listener {
    #[new]
    fn new(py: Python, name: &str, spec: Spec) -> Outcome<Self> {
        waiting(py, &false.into(), || {
            let place = place_of(&spec)?;
            Ok(Self { listener: Guarded::new(warpring::Listener::bind(name, spec_of(spec)?)?), place })
        })
    }

    fn accept(&self, py: Python, timeout: Timeout) -> Outcome<Ends> {
        self.listener.run(py, timeout.on_cpu(), |listener| ends_of(listener.accept(timeout.on_cpu())?, self.place))
    }

    fn try_accept(&self, py: Python) -> Outcome<Option<Ends>> {
        self.listener.attempt(py, |listener| {
            let accepted = listener.accept(Duration::ZERO);
            listener.is_ready()?;
            match accepted {
                Err(warpring::Error::TimedOut { .. }) => Ok(None),
                accepted => ends_of(accepted?, self.place).map(Some),
            }
        })
    }

    fn descriptor(&self, py: Python, is_public: bool) -> Outcome<RawFd> {
        self.listener.descriptor(py, is_public)
    }

    /// A client's number, and its ends if it is new.
    fn wait(&self, py: Python, timeout: Timeout) -> Outcome<(u64, Option<Ends>)> {
        self.listener.run(py, timeout.on_cpu(), |listener| match listener.wait(timeout.on_cpu())? {
            Event::Joined(id, channel) => Ok((id, Some(ends_of(channel, self.place)?))),
            Event::Ready(id) => Ok((id, None)),
            event => Err(Error::new_err(format!("an unknown event: {event:?}")).into()),
        })
    }

    fn close(&self, py: Python) -> Outcome {
        self.listener.close(py, |_| Ok(()))
    }
}
