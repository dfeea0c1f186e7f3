//! Two processes bounce a counter through host memory: `cargo run --release --example cpu_pingpong`.

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use warpring::{Channel, RingSpec};

const ROUNDS: u64 = 200_000;
const TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> Result<(), Box<dyn Error>> {
    match std::env::args().nth(1) {
        Some(name) => echo(&name),
        None => ping(&format!("cpu-pingpong-{}", std::process::id())),
    }
}

fn ping(name: &str) -> Result<(), Box<dyn Error>> {
    let mut peer = Command::new(std::env::current_exe()?).arg(name).spawn()?;
    let (mut tx, mut rx) = Channel::create(name, RingSpec::new(), TIMEOUT)?.split();
    let (started, mut answer) = (Instant::now(), [0; 8]);
    for round in 0..ROUNDS {
        tx.send(&round.to_le_bytes(), TIMEOUT)?;
        rx.recv_into(&mut answer, TIMEOUT)?;
        assert_eq!(u64::from_le_bytes(answer), round + 1);
    }
    println!("{:.2} µs a round trip", started.elapsed().as_secs_f64() * 1e6 / ROUNDS as f64);
    tx.close(TIMEOUT)?;
    assert!(peer.wait()?.success());
    Ok(())
}

fn echo(name: &str) -> Result<(), Box<dyn Error>> {
    let (mut tx, mut rx) = Channel::open(name, RingSpec::new(), TIMEOUT)?.split();
    let mut word = [0; 8];
    loop {
        match rx.recv_into(&mut word, TIMEOUT) {
            Ok(_) => tx.send(&(u64::from_le_bytes(word) + 1).to_le_bytes(), TIMEOUT)?,
            Err(warpring::Error::Closed { .. }) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}
