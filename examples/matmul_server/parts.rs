//! What each client of the tour does. None uses CUDA, so any may be killed.

use warpring::{DType, Header};

use crate::cache::{Counts, Limits};
use crate::client::Client;
use crate::client::Weight::{self, WasCached, WasSent};
use crate::common::{Outcome, TIMEOUT};
use crate::engine::Cpu;
use crate::link::{Address, Route};
use crate::process::pause;
use crate::protocol::{Dims, Frame, Kind, MESSAGE_FLOATS};
use crate::reference::{self, random_floats};

pub const LIMITS: Limits = Limits { bytes: 8 << 20, entries: 3 };

const SMALL: Dims = Dims { m: 5, k: 67, n: 45 };
const TURNED: Dims = Dims { k: SMALL.n, n: SMALL.k, ..SMALL };
const FIVE_MIB: Dims = Dims { m: 2, k: 1024, n: 1280 };
const NINE_MIB: Dims = Dims { m: 1, k: 1536, n: 1536 };
const UNFINISHED_KEY: u32 = 100;

/// A key, the dimensions, and what must become of the weight under `LIMITS`.
type Step = (Option<u32>, Dims, Weight);

const CACHE_STEPS: &[(&str, &[Step])] = &[
    ("a plain request", &[(None, SMALL, WasSent), (None, SMALL, WasSent)]),
    ("need weight, retry, then a hit", &[(Some(1), SMALL, WasSent), (Some(1), SMALL, WasCached)]),
    ("the same key with another shape", &[(Some(1), TURNED, WasSent), (Some(1), TURNED, WasCached)]),
    (
        "a fourth weight evicts the least recently used",
        &[
            (Some(2), SMALL, WasSent),
            (Some(3), SMALL, WasSent),
            (Some(1), TURNED, WasCached),
            (Some(4), SMALL, WasSent),
            (Some(1), TURNED, WasCached),
            (Some(2), SMALL, WasSent),
        ],
    ),
    (
        "two weights do not fit the budget",
        &[(Some(5), FIVE_MIB, WasSent), (Some(6), FIVE_MIB, WasSent), (Some(5), FIVE_MIB, WasSent)],
    ),
    (
        "a weight over the budget is used, not kept, and evicts nothing",
        &[(Some(7), NINE_MIB, WasSent), (Some(7), NINE_MIB, WasSent), (Some(5), FIVE_MIB, WasCached)],
    ),
    ("activations too long for one message", &[(Some(5), Dims { m: 300, ..FIVE_MIB }, WasCached)]),
];

/// What the server must have counted after `CACHE_STEPS`.
pub const CACHE_COUNTS: Counts = Counts { hits: 7, misses: 11, evicted_for_bytes: 4, evicted_for_entries: 3 };

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Part {
    Cache,
    BadRequests,
    /// Pauses after one request, then makes many, under keys that other workers use too.
    Worker,
    PausesInUpload,
    /// Pauses with more replies unread than its connection holds.
    PausesBeforeReplies,
    /// Finds that an unfinished upload left nothing in the cache.
    Latecomer,
}

pub fn play(part: Part, route: Route, address: &Address) -> Outcome {
    let connect = || address.connect(&Cpu, route).map(|link| Client { link });
    match part {
        Part::Cache => walk_through_cache(&mut connect()?),
        Part::BadRequests => send_bad_requests(route, address),
        Part::Worker => work(&mut connect()?),
        Part::PausesInUpload => pause_in_upload(&mut connect()?),
        Part::PausesBeforeReplies => pause_before_replies(&mut connect()?),
        Part::Latecomer => expect_weight(&mut connect()?, Some(UNFINISHED_KEY), FIVE_MIB, WasSent),
    }
}

/// Fresh activations, and the weight that every client makes for this key.
struct Problem {
    dims: Dims,
    a: Vec<f32>,
    b: Vec<f32>,
}

impl Problem {
    fn new(key: Option<u32>, dims: Dims) -> Self {
        let weight_seed = key.map_or_else(|| fastrand::u64(..), u64::from);
        let (a, b) = (random_floats(fastrand::u64(..), dims.m * dims.k), random_floats(weight_seed, dims.k * dims.n));
        Self { dims, a, b }
    }

    fn check<T>(&self, solve: impl FnOnce(&mut Vec<f32>) -> Outcome<T>) -> Outcome<T> {
        let mut product = vec![f32::NAN; self.dims.m * self.dims.n];
        let solved = solve(&mut product)?;
        reference::check(&product, &reference::product(self.dims, &self.a, &self.b)?).map(|()| solved)
    }
}

fn multiply(client: &mut Client<Cpu>, key: Option<u32>, dims: Dims) -> Outcome<Weight> {
    let problem = Problem::new(key, dims);
    problem.check(|product| client.multiply(key, dims, &problem.a, &problem.b, product))
}

fn expect_weight(client: &mut Client<Cpu>, key: Option<u32>, dims: Dims, expected: Weight) -> Outcome {
    match multiply(client, key, dims)? {
        found if found == expected => Ok(()),
        found => Err(format!("key {key:?} with {dims:?}: expected {expected:?}, found {found:?}").into()),
    }
}

fn walk_through_cache(client: &mut Client<Cpu>) -> Outcome {
    for (title, steps) in CACHE_STEPS {
        steps.iter().try_for_each(|&(key, dims, weight)| expect_weight(client, key, dims, weight))?;
        println!("{title}");
    }
    Ok(())
}

fn work(client: &mut Client<Cpu>) -> Outcome {
    multiply(client, None, SMALL)?;
    pause()?;
    // One key more than the cache holds, so weights are evicted while others use them.
    let keys = 10..=10 + LIMITS.entries as u32;
    (0..50).try_for_each(|_| {
        let dims = Dims { m: fastrand::usize(1..=8), k: 256, n: 192 };
        multiply(client, Some(fastrand::u32(keys.clone())), dims).map(drop)
    })
}

fn pause_in_upload(client: &mut Client<Cpu>) -> Outcome {
    let problem = Problem::new(Some(UNFINISHED_KEY), FIVE_MIB);
    client.link.send(Frame::request(Kind::Store, UNFINISHED_KEY, FIVE_MIB), &problem.a, 0)?;
    for (number, (piece, start)) in FIVE_MIB.weight_pieces().enumerate() {
        if number == 2 {
            pause()?;
        }
        client.link.send(piece, &problem.b, start)?;
    }
    problem.check(|product| client.reply(FIVE_MIB, product, 0).map(drop))
}

fn pause_before_replies(client: &mut Client<Cpu>) -> Outcome {
    // Tiny requests for 1 MiB each. The server stops after the 16th, and the rest fit its own ring.
    let dims = Dims { m: 512, k: 1, n: 512 };
    let problems: Vec<_> = (0..20).map(|_| Problem::new(None, dims)).collect();
    for Problem { a, b, .. } in &problems {
        client.request(Frame::request(Kind::Plain, 0, dims), a, 0, b)?;
    }
    pause()?;
    problems.iter().try_for_each(|problem| problem.check(|product| client.reply(dims, product, 0).map(drop)))
}

fn send_bad_requests(route: Route, address: &Address) -> Outcome {
    let request = |kind, m, k, n| Frame::request(kind, 1, Dims { m, k, n });
    let mut cases = vec![
        (vec![request(Kind::Multiply, 0, 4, 4)], Kind::BadDimensions),
        (vec![request(Kind::Multiply, 4, 4, 0)], Kind::BadDimensions),
        (vec![request(Kind::Multiply, usize::MAX, 0, 4)], Kind::BadDimensions),
        (vec![request(Kind::Multiply, 1024, 1, 1024)], Kind::BadDimensions),
        (vec![request(Kind::Store, 1, 1 << 16, 1 << 16)], Kind::BadDimensions),
        (vec![request(Kind::Product, 4, 4, 4)], Kind::Malformed),
        (vec![request(Kind::Store, 4, 4, 4), Frame::matrix(Kind::Piece, 1, 15)], Kind::Malformed),
    ];
    if route == Route::Ring {
        let too_long = Header::tensor(DType::F32, &[2, MESSAGE_FLOATS])?;
        let tag = request(Kind::Multiply, 1, 1, 1).to_header()?.tag().unwrap_or_default();
        for (header, refusal) in [(too_long.with_tag(tag), Kind::BadDimensions), (Header::bytes(5), Kind::Malformed)] {
            let mut channel = address.channel()?;
            // The server may hang up on the first slot.
            _ = channel.producer().send_with(&header, &[&vec![0; header.len()]], TIMEOUT);
            expect_refusal(Frame::from_header(channel.recv(TIMEOUT)?.header()), refusal)?;
        }
    } else {
        // A ring's header cannot even describe this one.
        cases.push((vec![request(Kind::Multiply, (1 << 63) + 1, 2, 2)], Kind::BadDimensions));
    }
    let zeros = vec![0.0; MESSAGE_FLOATS];
    for (frames, refusal) in cases {
        let mut link = address.connect(&Cpu, route)?;
        frames.into_iter().try_for_each(|frame| link.send(frame, &zeros, 0))?;
        expect_refusal(link.expect()?, refusal)?;
    }
    Ok(())
}

fn expect_refusal(reply: Frame, refusal: Kind) -> Outcome {
    if reply == Frame::empty(refusal) { Ok(()) } else { Err(format!("expected {refusal:?}, found {reply:?}").into()) }
}
