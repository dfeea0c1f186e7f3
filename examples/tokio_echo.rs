//! An echo server and its clients as tokio tasks on one thread. They could as well be in different processes.

use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use warpring::{Channel, Consumer, Error, Listener, Message, Producer, Readiness, RingSpec};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const CLIENTS: usize = 8;
const ROUNDS: usize = 1000;

/// Something with a descriptor that tokio watches.
struct Watched<T>(T, AsyncFd<Readiness>);

impl<T> Watched<T> {
    fn new(mut owner: T, readiness: fn(&mut T) -> warpring::Result<Readiness>) -> Outcome<Self> {
        let descriptor = readiness(&mut owner)?;
        // SAFETY: a `Readiness` keeps its one descriptor open.
        let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
        Ok(Self(owner, descriptor))
    }

    /// The call that follows does not wait, so a future that is dropped has either done it or not begun.
    async fn when(&mut self, is_ready: impl Fn(&mut T) -> warpring::Result<bool>) -> Outcome<&mut T> {
        while !is_ready(&mut self.0)? {
            self.1.readable().await?.clear_ready();
        }
        Ok(&mut self.0)
    }
}

struct Link(Watched<Producer>, Watched<Consumer>);

impl Link {
    fn new(channel: Channel) -> Outcome<Self> {
        let (tx, rx) = channel.split();
        Ok(Self(Watched::new(tx, Producer::readiness)?, Watched::new(rx, Consumer::readiness)?))
    }

    async fn send(&mut self, payload: &[u8]) -> Outcome {
        Ok(self.0.when(|tx| tx.has_room(payload.len())).await?.try_send(payload)?)
    }

    async fn recv(&mut self) -> Outcome<Message> {
        Ok(self.1.when(Consumer::is_ready).await?.try_recv()?)
    }
}

async fn echo(mut client: Link) -> Outcome {
    loop {
        let request = client.recv().await?;
        client.send(&request).await?;
    }
}

async fn serve(listener: Listener) -> Outcome {
    let mut listener = Watched::new(listener, Listener::readiness)?;
    loop {
        match listener.when(Listener::is_ready).await?.accept(Duration::ZERO) {
            Ok(channel) => drop(tokio::spawn(echo(Link::new(channel)?))),
            // The client has left again.
            Err(Error::TimedOut { .. }) => {}
            Err(error) => eprintln!("a client was turned away: {error}"),
        }
    }
}

async fn ask(name: String, client: usize) -> Outcome {
    let open = move || Channel::open(&name, spec(), Duration::from_secs(10));
    let mut server = Link::new(tokio::task::spawn_blocking(open).await??)?;
    for round in 0..ROUNDS {
        let request = format!("round {round} of client {client}");
        server.send(request.as_bytes()).await?;
        assert_eq!(&*server.recv().await?, request.as_bytes());
    }
    Ok(())
}

fn spec() -> RingSpec {
    RingSpec::new().slots(4).slot_bytes(256)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    let name = format!("tokio-echo-{}", std::process::id());
    tokio::spawn(serve(Listener::bind(&name, spec())?));
    let clients = tokio::task::JoinSet::from_iter((0..CLIENTS).map(|client| ask(name.clone(), client)));
    clients.join_all().await.into_iter().collect::<Outcome>()?;
    println!("{CLIENTS} clients got {ROUNDS} answers each");
    Ok(())
}

#[test]
fn every_client_is_answered() {
    main().unwrap();
}
