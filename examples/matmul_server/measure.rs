//! Times a warm one-token request over each route, in turn with the bare matmul.

use std::io;
use std::time::Instant;

use clap::ValueEnum;

use crate::cache::Limits;
use crate::client::Client;
use crate::common::Outcome;
use crate::engine::Engine;
use crate::link::{Address, Route};
use crate::process::{Process, word_for};
use crate::protocol::Dims;
use crate::reference::{self, random_floats};
use crate::server::Server;

const KEY: u32 = 1;
const REQUESTS_PER_TURN: usize = 48;
/// Requests rotate among this many tokens, so a stale reply is a wrong one.
const TOKENS: usize = 7;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Place {
    Host,
    Gpu,
}

struct Samples(Vec<f64>);

impl Samples {
    fn quantile(&mut self, fraction: f64) -> f64 {
        self.0.sort_by(f64::total_cmp);
        self.0[(self.0.len() as f64 * fraction) as usize]
    }

    fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len() as f64
    }
}

struct Contender {
    timer: Process,
    place: Place,
    routes: Vec<(Route, Samples)>,
}

fn microseconds(work: impl FnOnce() -> Outcome) -> Outcome<f64> {
    let started = Instant::now();
    work().map(|()| started.elapsed().as_secs_f64() * 1e6)
}

pub fn run<E: Engine>(engine: &E, places: &[Place], width: usize, rounds: usize) -> Outcome {
    let dims = Dims { m: 1, k: width, n: width };
    let server = Server::new(engine, Limits { bytes: 4 * width * width, entries: 1 });
    let (token, mut product) = (engine.buffer_from(&random_floats(0, width))?, engine.buffer(width)?);
    server.serve_during(|address| {
        let enter = |&place: &Place| {
            let routes = Route::value_variants().iter().copied();
            let routes = routes.filter(|&route| route != Route::RingWithCopies || place == Place::Gpu);
            let timer = Process::start(address, &["time", &word_for(place), &width.to_string()])?;
            Ok(Contender { timer, place, routes: routes.map(|route| (route, Samples(Vec::new()))).collect() })
        };
        let mut contenders = places.iter().map(enter).collect::<Outcome<Vec<_>>>()?;
        let mut bare = Samples(Vec::new());
        // Round 0 connects, uploads the weight and warms up.
        for round in 0..=rounds {
            for Contender { timer, routes, .. } in &mut contenders {
                for (route, samples) in routes {
                    timer.tell(&word_for(*route))?;
                    let times = timer.hear()?.split(' ').map(str::parse).collect::<Result<Vec<f64>, _>>()?;
                    samples.0.extend(times.into_iter().filter(|_| round > 0));
                }
            }
            // Back to back, so that launching and waiting count against the routes rather than the matmul.
            let weight = server.cache.lock().unwrap().get(KEY, [width, width]).ok_or("the weight was not kept")?;
            let turn = microseconds(|| {
                (0..REQUESTS_PER_TURN).try_for_each(|_| engine.multiply(dims, &token, &weight, &mut product))?;
                engine.wait()
            })?;
            bare.0.extend((round > 0).then_some(turn / REQUESTS_PER_TURN as f64));
        }
        let (bare, requests) = (bare.quantile(0.5), rounds * REQUESTS_PER_TURN);
        println!("\nOne token by a {width} × {width} weight, {} bytes each way, {requests} times a route:", 4 * width);
        println!("  the matmul alone takes {bare:.1} µs");
        for mut contender in contenders {
            report(&mut contender, bare);
            contender.timer.finish()?;
        }
        println!("  {}", server.counts());
        Ok(())
    })
}

fn report(Contender { place, routes, .. }: &mut Contender, bare: f64) {
    let title = format!("{} activations, µs", word_for(*place));
    println!("  {title:<22}{:>9}{:>9}{:>9}{:>9}{:>9}", "median", "mean", "99%", "on top", "÷ ring");
    let mut ring = None;
    for (route, samples) in routes {
        let (median, mean, tail) = (samples.quantile(0.5), samples.mean(), samples.quantile(0.99));
        let (name, on_top) = (word_for(*route), median - bare);
        let ring = *ring.get_or_insert(on_top);
        // On a busy CPU the matmul's own time can vary by more than a route adds.
        let ratio = if ring > 0.0 && on_top > 0.0 { format!("{:.2}", on_top / ring) } else { "-".into() };
        println!("    {name:<20}{median:>9.1}{mean:>9.1}{tail:>9.1}{on_top:>9.1}{ratio:>9}");
    }
}

/// The client. For each route named on its input, it makes a turn of requests and prints their times.
pub fn time<E: Engine>(engine: &E, width: usize, address: &Address) -> Outcome {
    let dims = Dims { m: 1, k: width, n: width };
    let (tokens, weight) = (random_floats(fastrand::u64(..), TOKENS * width), random_floats(KEY.into(), width * width));
    let expected = reference::product(Dims { m: TOKENS, ..dims }, &tokens, &weight)?;
    let tokens = tokens.chunks(width).map(|token| engine.buffer_from(token)).collect::<Outcome<Vec<_>>>()?;
    let (weight, mut product, mut found) = (engine.buffer_from(&weight)?, engine.buffer(width)?, vec![0.0; width]);
    let mut problems = tokens.iter().zip(expected.chunks(width)).cycle();
    let mut clients: Vec<Option<Client<E>>> = Route::value_variants().iter().map(|_| None).collect();
    for line in io::stdin().lines() {
        let route = Route::from_str(&line?, false)?;
        let client = match &mut clients[route as usize] {
            Some(client) => client,
            vacant => vacant.insert(Client { link: address.connect(engine, route)? }),
        };
        let mut times = Vec::new();
        // The first request of a turn wakes the server's thread, and is not counted.
        for (token, expected) in problems.by_ref().take(1 + REQUESTS_PER_TURN) {
            times.push(microseconds(|| client.multiply(Some(KEY), dims, token, &weight, &mut product).map(drop))?);
            engine.download(&product, 0..width, &mut found)?;
            reference::check(&found, expected)?;
        }
        println!("{}", times[1..].iter().map(f64::to_string).collect::<Vec<_>>().join(" "));
    }
    Ok(())
}
