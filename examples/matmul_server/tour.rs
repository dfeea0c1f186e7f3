//! Takes a server with a small cache through all that it must handle.

use crate::common::Outcome;
use crate::engine::Engine;
use crate::link::Route;
use crate::parts::{CACHE_COUNTS, LIMITS, Part};
use crate::process::{Process, word_for};
use crate::server::Server;

const WORKERS: usize = 4;

pub fn run<E: Engine>(engine: &E, route: Route, injects_fault: bool) -> Outcome {
    let route = word_for(route);
    println!("\nOver {route}, with a cache of {} MiB and {} entries:", LIMITS.bytes >> 20, LIMITS.entries);
    let server = Server { injects_fault, ..Server::new(engine, LIMITS) };
    server.serve_during(|address| {
        let start = |part| Process::start(address, &["play", &word_for(part), &route]);
        let until_paused = |part| start(part).and_then(|mut client| client.hear().map(|_| client));

        let mut walker = start(Part::Cache)?;
        while let Ok(passed) = walker.hear() {
            println!("  ok: {passed}");
        }
        walker.finish()?;
        println!("  {}", server.counts());
        if server.counts() != CACHE_COUNTS {
            return Err(format!("the server should have counted {CACHE_COUNTS}").into());
        }

        let troubled = [Part::Worker, Part::PausesInUpload, Part::PausesBeforeReplies];
        let doomed = troubled.map(until_paused).into_iter().collect::<Outcome<Vec<_>>>()?;
        let stalled = troubled.map(until_paused).into_iter().collect::<Outcome<Vec<_>>>()?;
        let mut workers = (0..WORKERS).map(|_| until_paused(Part::Worker)).collect::<Outcome<Vec<_>>>()?;
        let offender = start(Part::BadRequests)?;
        workers.iter_mut().try_for_each(|worker| worker.tell("go"))?;
        doomed.into_iter().try_for_each(Process::kill)?;
        offender.finish()?;
        println!("  ok: empty, oversized, overflowing and malformed requests are refused");
        workers.into_iter().try_for_each(Process::finish)?;
        println!("  ok: {WORKERS} clients share keys, while 3 stall and 3 are killed: idle, uploading, replies unread");
        start(Part::Latecomer)?.finish()?;
        println!("  ok: half an upload leaves nothing in the cache");
        stalled.into_iter().try_for_each(Process::finish)?;
        println!("  ok: the stalled clients go on and get their products");
        println!("  {} in all", server.counts());
        Ok(())
    })
}
