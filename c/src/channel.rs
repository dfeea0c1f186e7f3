//! Channels, which C holds as their two ends, and listeners.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::ptr;

use warpring::{Channel, Event, Listener};

use crate::arguments::{cleared, handle, required, seconds, text};
use crate::consumer::warpring_consumer;
use crate::producer::warpring_producer;
use crate::spec::{spec_from, warpring_spec};
use crate::status::{Result, free, guard, warpring_status};

/// A name that outlives its clients, and gives each a fresh channel.
pub struct warpring_listener {
    listener: Listener,
}

/// Two rings between two processes, one each way. Each end is used and freed on its own.
#[repr(C)]
pub struct warpring_channel {
    pub producer: *mut warpring_producer,
    pub consumer: *mut warpring_consumer,
}

/// In an event's `kind`: a new client, whose channel is now yours. The listener waits on it until its
/// consumer is freed.
pub const WARPRING_EVENT_JOINED: u32 = 1;
/// In an event's `kind`: the client's next receive will find a message, or that it has left.
pub const WARPRING_EVENT_READY: u32 = 2;

/// What a listener found.
#[repr(C)]
pub struct warpring_event {
    /// Ignore a kind that you do not know.
    pub kind: u32,
    /// A number that no other client of this listener gets.
    pub client: u64,
    /// Both ends are NULL unless the client has just joined.
    pub channel: warpring_channel,
}

const NO_CHANNEL: warpring_channel = warpring_channel { producer: ptr::null_mut(), consumer: ptr::null_mut() };

impl From<Channel> for warpring_channel {
    fn from(channel: Channel) -> Self {
        let (producer, consumer) = channel.split();
        Self { producer: handle(producer), consumer: handle(consumer) }
    }
}

fn connect(out: Option<&mut MaybeUninit<warpring_channel>>, make: impl FnOnce() -> Result<Channel>) -> warpring_status {
    guard(|| {
        let channel = required(out, "channel")?.write(NO_CHANNEL);
        *channel = make()?.into();
        Ok(())
    })
}

/// Waits under `name` for one peer. `spec` describes the ring on which this side receives, and may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_channel_create(
    name: *const c_char,
    spec: *const warpring_spec,
    timeout: f64,
    channel: Option<&mut MaybeUninit<warpring_channel>>,
) -> warpring_status {
    connect(channel, || {
        // SAFETY: the caller passes a C string and a spec, or nulls.
        let (name, spec) = unsafe { (text(name, "name")?, spec_from(spec)?) };
        Ok(Channel::create(name, spec, seconds(timeout)?)?)
    })
}

/// Connects to the channel or listener at `name`, waiting for it to appear and to accept. `spec` is as in
/// warpring_channel_create.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_channel_open(
    name: *const c_char,
    spec: *const warpring_spec,
    timeout: f64,
    channel: Option<&mut MaybeUninit<warpring_channel>>,
) -> warpring_status {
    connect(channel, || {
        // SAFETY: the caller passes a C string and a spec, or nulls.
        let (name, spec) = unsafe { (text(name, "name")?, spec_from(spec)?) };
        Ok(Channel::open(name, spec, seconds(timeout)?)?)
    })
}

/// Takes `name`. `spec` describes each ring on which this side will receive, and may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpring_listener_bind(
    name: *const c_char,
    spec: *const warpring_spec,
    listener: Option<&mut MaybeUninit<*mut warpring_listener>>,
) -> warpring_status {
    guard(|| {
        let listener = cleared(listener, "listener")?;
        // SAFETY: the caller passes a C string and a spec, or nulls.
        let (name, spec) = unsafe { (text(name, "name")?, spec_from(spec)?) };
        *listener = handle(warpring_listener { listener: Listener::bind(name, spec)? });
        Ok(())
    })
}

/// Waits for the next client. warpring_listener_wait does not watch a channel from here.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_listener_accept(
    listener: Option<&mut warpring_listener>,
    timeout: f64,
    channel: Option<&mut MaybeUninit<warpring_channel>>,
) -> warpring_status {
    connect(channel, || Ok(required(listener, "listener")?.listener.accept(seconds(timeout)?)?))
}

/// Waits for a new client, or for news from any that it has announced. The listener outlives a failure.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_listener_wait(
    listener: Option<&mut warpring_listener>,
    timeout: f64,
    event: Option<&mut MaybeUninit<warpring_event>>,
) -> warpring_status {
    guard(|| {
        let event = required(event, "event")?.write(warpring_event { kind: 0, client: 0, channel: NO_CHANNEL });
        match required(listener, "listener")?.listener.wait(seconds(timeout)?)? {
            Event::Joined(client, channel) => {
                *event = warpring_event { kind: WARPRING_EVENT_JOINED, client, channel: channel.into() };
            }
            Event::Ready(client) => (event.kind, event.client) = (WARPRING_EVENT_READY, client),
            _ => {}
        }
        Ok(())
    })
}

/// Frees the name and the handle, which may be NULL. Its channels go on.
#[unsafe(no_mangle)]
pub extern "C" fn warpring_listener_free(listener: Option<Box<warpring_listener>>) {
    free(listener);
}
