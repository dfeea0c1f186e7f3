//! What the test programs share. Each uses a part of it.
#![allow(dead_code)]

pub mod chaos;
pub mod collectives;
pub mod communicators;
pub mod conformance;
pub mod machine;
mod scene;
pub mod survival;
pub mod updates;

use std::time::Duration;

#[allow(unused_imports)]
pub use scene::{Peer, Role, Scene, pause, say};
#[allow(unused_imports)]
pub use warpring::internals::{AnyConsumer, AnyProducer, Drive, Driven, Toolbox, filled, is_filled};
use warpring::{Consumer, Error, Producer, RingSpec};

/// Never reached by a test that passes.
pub const LONG: Duration = Duration::from_secs(30);
/// Always reached.
pub const SHORT: Duration = Duration::from_millis(30);

pub fn small() -> RingSpec {
    RingSpec::new().slots(4).slot_bytes(256)
}

/// Both ends in this process.
pub fn ends(name: &str, spec: RingSpec) -> (Producer, Consumer) {
    (Producer::create(name, spec).unwrap(), Consumer::open(name, LONG).unwrap())
}

pub trait IntoError {
    fn into_error(self) -> Error;
}

impl IntoError for Error {
    fn into_error(self) -> Error {
        self
    }
}

impl IntoError for Box<dyn std::error::Error + Send + Sync> {
    fn into_error(self) -> Error {
        *self.downcast().unwrap()
    }
}

/// Asserts that a call fails with this kind of error, and that its message has each of the texts.
#[macro_export]
macro_rules! fails {
    ($call:expr, $kind:ident $(, $text:expr)* $(,)?) => {{
        let Err(error) = $call else { panic!("{} succeeded", stringify!($call)) };
        let error = $crate::common::IntoError::into_error(error);
        assert!(matches!(error, warpring::Error::$kind { .. }), "expected {}, got {error:?}", stringify!($kind));
        $(assert!(error.to_string().contains(&$text.to_string()), "no `{}` in: {error}", $text);)*
    }};
}

/// The descriptors of the kinds that rings use, and the mappings of rings.
pub fn ring_resources() -> (usize, usize) {
    let targets =
        std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
    let is_ours = |target: &str| ["socket:", "warpring", "timerfd", "eventfd"].iter().any(|kind| target.contains(kind));
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    (targets.filter(|target| is_ours(&target.to_string_lossy())).count(), maps.matches("memfd:warpring").count())
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = std::time::Instant::now();
    while !holds() {
        assert!(started.elapsed() < LONG, "never happened: {what}");
        std::thread::sleep(Duration::from_micros(300));
    }
}

/// A count that a long run raises through the environment.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}
