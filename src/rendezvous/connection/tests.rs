use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::mpsc;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::*;
use crate::os::socket;

const LONG: Duration = Duration::from_secs(20);

fn pair() -> (Arc<Connection>, Arc<Connection>) {
    let (one, other) = socket::pair().unwrap();
    (Connection::over("pair", one).unwrap(), Connection::over("pair", other).unwrap())
}

fn send_byte(connection: &Connection, purpose: u64, value: u8) {
    let (region, offer) = Region::on_host(4096).unwrap();
    // SAFETY: the region has that byte, and nobody else has it yet.
    unsafe { region.mapping().unwrap().start().write(value) };
    connection.send_region(purpose, &offer, 4096).unwrap();
}

fn recv_byte(connection: &Connection, purpose: u64) -> u8 {
    let (region, bytes) = connection.recv_region(purpose, LONG).unwrap().unwrap();
    assert_eq!(bytes, 4096);
    // SAFETY: the region has that byte, and its sender is done with it.
    unsafe { region.mapping().unwrap().start().read() }
}

#[test]
fn offers_are_taken_by_purpose_and_in_order_even_after_a_hang_up() {
    let (sender, receiver) = pair();
    assert!(receiver.recv_region(1, Duration::ZERO).unwrap().is_none() && !receiver.has_hung_up());
    [(1, 10), (2, 20), (1, 11)].into_iter().for_each(|(purpose, value)| send_byte(&sender, purpose, value));
    drop(sender);
    assert!(receiver.has_hung_up());
    assert_eq!([2, 1, 1].map(|purpose| recv_byte(&receiver, purpose)), [20, 10, 11]);
    assert!(matches!(receiver.recv_region(1, LONG), Err(Error::PeerDied { .. })));
}

#[test]
fn a_waiting_thread_and_a_subscriber_hear_of_an_offer_and_of_the_hang_up() {
    let ((sender, receiver), (tell, told)) = (pair(), mpsc::channel());
    let _subscription = receiver.subscribe(move |event| tell.send(event).unwrap()).unwrap();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| recv_byte(&receiver, 7));
        std::thread::sleep(Duration::from_millis(20));
        send_byte(&sender, 7, 70);
        assert_eq!(waiting.join().unwrap(), 70);
    });
    drop(sender);
    let events = [(); 2].map(|()| told.recv_timeout(LONG).unwrap());
    assert_eq!(events, [ConnectionEvent::Arrived { purpose: 7 }, ConnectionEvent::HungUp]);
}

#[test]
fn every_ring_keeps_its_connection_open_and_hears_of_the_hang_up() {
    let ((creator, opener), spec) = (pair(), RingSpec::new().slots(2).slot_bytes(64));
    let created = [1, 2].map(|purpose| creator.create_ring(purpose, &spec, End::PRODUCER).unwrap());
    let open = |purpose| opener.open_ring(purpose, End::CONSUMER, LONG).unwrap().unwrap();
    let is_gone = |ring: &Shared| ring.memory.page(End::CONSUMER).peer_gone.load(Acquire) != 0;
    let early = open(1);
    assert_eq!(early.memory.page(End::PRODUCER).pid.load(Relaxed), u64::from(std::process::id()));
    drop(creator);
    assert!(!opener.has_hung_up() && !is_gone(&early));
    created.iter().for_each(|ring| ring.hang_up());
    assert!(opener.has_hung_up() && is_gone(&early) && is_gone(&open(2)));
}

#[test]
fn an_offer_of_the_wrong_kind_or_garbage_is_refused() {
    let (sender, receiver) = pair();
    send_byte(&sender, 1, 0);
    assert!(matches!(receiver.open_ring(1, End::CONSUMER, LONG), Err(Error::Corrupt { .. })));
    sender.send(HandshakeMessage::Greeting(0)).unwrap();
    assert!(matches!(receiver.recv_region(1, LONG), Err(Error::Corrupt { .. })));
    assert!(!receiver.has_hung_up());
    drop(sender);
    assert!(receiver.has_hung_up());
}

#[test]
fn a_listener_greets_one_peer_and_takes_another_only_in_its_place() {
    let folder = tempfile::tempdir().unwrap();
    let name = folder.path().join("pair").into_os_string().into_string().unwrap();
    let listener = ConnectionListener::bind(&name, 1).unwrap();
    let (first, greeting) = Connection::connect(&name, 2, LONG, || Ok(())).unwrap();
    assert_eq!(greeting, 1);
    assert!(matches!(Connection::connect(&name, 3, Duration::ZERO, || Ok(())), Err(Error::Refused { .. })));
    drop(first);
    let (second, _) = Connection::connect(&name, 4, LONG, || Ok(())).unwrap();
    send_byte(&second, 1, 40);
    let (accepted, greeting) = listener.try_accept().unwrap().unwrap();
    drop(listener);
    assert_eq!((greeting, recv_byte(&accepted, 1)), (4, 40));
}

#[test]
fn an_offer_that_finds_no_free_descriptor_is_an_error_and_is_not_lost() {
    // The limit is the whole process's, so the test runs again in one of its own.
    if std::env::var_os("RUNS_ALONE").is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        let output = alone.args(["--exact", std::thread::current().name().unwrap()]).env("RUNS_ALONE", "1").output();
        let report = String::from_utf8(output.unwrap().stdout).unwrap();
        return assert!(report.contains("1 passed"), "{report}");
    }
    let ((sender, receiver), (_region, offer)) = (pair(), Region::on_host(4096).unwrap());
    let (usual, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 3, most).unwrap();
    sender.send_region(1, &offer, 4096).unwrap();
    drop(sender);
    let error = receiver.recv_region(1, LONG).err().unwrap().to_string();
    assert!(error.contains("Too many open files") && receiver.has_hung_up(), "{error}");
    setrlimit(Resource::RLIMIT_NOFILE, usual, most).unwrap();
    assert_eq!(recv_byte(&receiver, 1), 0);
}
