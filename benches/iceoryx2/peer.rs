//! The median round trip, in µs, of 8 bytes between two processes that spin on iceoryx2 subscribers.

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use iceoryx2::prelude::*;

const ROUNDS: u64 = 200_000;

fn main() -> Result<(), Box<dyn Error>> {
    set_log_level(LogLevel::Error);
    let parent = std::env::args().nth(1);
    let run = parent.clone().unwrap_or_else(|| std::process::id().to_string());
    let child = parent.is_none().then(|| Command::new(std::env::current_exe()?).arg(&run).spawn()).transpose()?;
    let node = NodeBuilder::new().create::<ipc::Service>()?;
    // The smallest service that does the job, as in iceoryx2's own latency benchmark.
    let service = |way: &str| -> Result<_, Box<dyn Error>> {
        let builder = node.service_builder(&format!("{way}-{run}").as_str().try_into()?).publish_subscribe::<u64>();
        Ok(builder
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(1)
            .open_or_create()?)
    };
    let (ping, pong) = (service("ping")?, service("pong")?);
    let (outbound, inbound) = if child.is_some() { (ping, pong) } else { (pong, ping) };
    let (tx, rx) = (outbound.publisher_builder().create()?, inbound.subscriber_builder().create()?);
    while outbound.dynamic_config().number_of_subscribers() == 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    let recv = || -> Result<u64, Box<dyn Error>> {
        for _ in 0..1u64 << 28 {
            if let Some(sample) = rx.receive()? {
                return Ok(*sample);
            }
        }
        Err("the peer is silent".into())
    };
    let Some(mut child) = child else {
        (0..ROUNDS).try_for_each(|_| recv().and_then(|word| Ok(tx.send_copy(word).map(drop)?)))?;
        // The last echo must be read before its publisher goes.
        return recv().map(drop);
    };
    let mut took = Vec::new();
    for round in 0..ROUNDS {
        let started = Instant::now();
        tx.send_copy(round)?;
        let echo = recv()?;
        took.push(started.elapsed());
        assert_eq!(echo, round);
    }
    tx.send_copy(0)?;
    child.wait()?;
    took.sort();
    println!("{:.3}", took[took.len() / 2].as_secs_f64() * 1e6);
    Ok(())
}
