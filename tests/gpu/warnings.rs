//! What the library warns of in this process.

use std::fmt::Debug;
use std::sync::Mutex;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Keeper;

impl Subscriber for Keeper {
    fn enabled(&self, metadata: &Metadata) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event) {
        event.record(&mut |_: &Field, text: &dyn Debug| WARNINGS.lock().unwrap().push(format!("{text:?}")));
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Once in a process of the test's own.
pub fn keep() {
    tracing::subscriber::set_global_default(Keeper).unwrap();
}

/// Those since the last call.
pub fn take() -> Vec<String> {
    let mut found = std::mem::take(&mut *WARNINGS.lock().unwrap());
    // The card has no use for that architecture's machine code.
    found.retain(|warning| !(super::machine::has_quirk("sm86") && warning.starts_with("compiling kernels")));
    found
}

/// Asserts that there has been one warning since the last call, which has that text, or with `None` that there was none.
#[track_caller]
pub fn expect(text: Option<&str>) {
    let found = take();
    let is_right =
        found.len() == usize::from(text.is_some()) && found.iter().zip(text).all(|(it, text)| it.contains(text));
    assert!(is_right, "expected {text:?}, and the warnings are {found:?}");
}
