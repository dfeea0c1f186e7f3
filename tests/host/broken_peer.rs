//! Garbage and silence on the socket, and nonsense in shared memory.

use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{self, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use warpring::internals::{Tamperable, fuzz_handshake, fuzz_ring, fuzz_shares};
use warpring::{Channel, Consumer, Listener, Producer};

use crate::common::*;
use crate::fails;

/// `LAYOUT_VERSION`.
const VERSION: u32 = 11;

fn new_socket() -> OwnedFd {
    socket::socket(socket::AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None).unwrap()
}

fn call(name: &str) -> OwnedFd {
    let caller = new_socket();
    socket::connect(caller.as_raw_fd(), &UnixAddr::new(name).unwrap()).unwrap();
    caller
}

fn send(socket: &OwnedFd, bytes: &[u8], file: Option<&std::fs::File>) {
    let files: Vec<_> = file.iter().map(|file| file.as_raw_fd()).collect();
    socket::sendmsg::<()>(
        socket.as_raw_fd(),
        &[IoSlice::new(bytes)],
        &[ControlMessage::ScmRights(&files)],
        MsgFlags::empty(),
        None,
    )
    .unwrap();
}

/// A handshake message whose description starts with `words`: version, slots, slot size, and so on.
fn frame(version: u32, kind: u32, value: u64, words: &[u64]) -> Vec<u8> {
    let mut bytes = [b"warpring", &version.to_le_bytes()[..], &kind.to_le_bytes(), &value.to_le_bytes()].concat();
    bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    bytes.resize(152, 0);
    bytes
}

/// What opening gives when the creator answers with `answer`, or says nothing.
fn open_against(answer: Option<&[u8]>, file: Option<&std::fs::File>) -> warpring::Result<Consumer> {
    let (scene, door) = (Scene::new(), new_socket());
    socket::bind(door.as_raw_fd(), &UnixAddr::new(scene.name("r").as_str()).unwrap()).unwrap();
    socket::listen(&door, socket::Backlog::MAXCONN).unwrap();
    std::thread::scope(|scope| {
        let _creator = scope.spawn(|| {
            let caller = socket::accept4(&door, SockFlag::SOCK_CLOEXEC).unwrap();
            answer.inspect(|answer| send(&caller, answer, file));
            while nix::unistd::read(&caller, &mut [0; 200]).is_ok_and(|length| length > 0) {}
        });
        Consumer::open(&scene.name("r"), if answer.is_some() { LONG } else { SHORT })
    })
}

#[test]
fn an_opener_refuses_a_broken_creator() {
    let unsealed = tempfile::tempfile().unwrap();
    unsealed.set_len(1 << 20).unwrap();
    fails!(open_against(None, None), TimedOut, "to answer");
    fails!(open_against(Some(b"HTTP/1.1 200 OK"), None), Corrupt, "not warpring's");
    fails!(open_against(Some(&[0; 5000]), None), Limit, "handshake", "1024");
    fails!(open_against(Some(&frame(77, 2, 0, &[])[..20]), None), LayoutVersion, "v77", format!("v{VERSION}"));
    fails!(open_against(Some(&frame(VERSION, 4, 1, &[])), None), Corrupt, "out of turn");
    fails!(open_against(Some(&frame(VERSION, 2, 0, &[1, 4, 64])), None), Corrupt);
    fails!(open_against(Some(&frame(VERSION, 2, 0, &[1, 5, 64])), Some(&unsealed)), Corrupt, "power of two");
    fails!(open_against(Some(&frame(VERSION, 2, 0, &[1, 4, 64])), Some(&unsealed)), Corrupt, "not sealed");
}

#[test]
fn garbage_silence_and_half_a_handshake_do_not_keep_a_real_peer_out() {
    let scene = Scene::new();
    let mut tx = Producer::create(&scene.name("r"), small()).unwrap();
    let _silent: Vec<_> = (0..300).map(|_| call(&scene.name("r"))).collect();
    for garbage in
        [&b"GET /"[..], &[7; 4000], &frame(1, 1, 1, &[]), &frame(VERSION, 99, 0, &[]), &frame(VERSION, 3, 9, &[])]
    {
        let (caller, mut answer) = (call(&scene.name("r")), [0; 200]);
        send(&caller, garbage, None);
        // The refusal carries our version, so that a peer with another layout can say so.
        assert_eq!(nix::unistd::read(&caller, &mut answer), Ok(152));
        assert_eq!(answer[..16], frame(VERSION, 5, 0, &[])[..16]);
    }
    let looker = call(&scene.name("r"));
    send(&looker, &frame(VERSION, 1, 1, &[]), None);
    drop(looker);
    tx.send(b"unharmed", LONG).unwrap();
    assert_eq!(*Consumer::open(&scene.name("r"), LONG).unwrap().recv(LONG).unwrap(), *b"unharmed");
}

#[test]
fn a_client_with_an_unusable_ring_does_not_harm_the_listener() {
    let scene = Scene::new();
    let (name, unsealed) = (scene.name("l"), tempfile::tempfile().unwrap());
    let mut listener = Listener::bind(&name, small()).unwrap();
    let broken = call(&name);
    send(&broken, &frame(VERSION, 6, 0, &[1, 4, 64]), Some(&unsealed));
    std::thread::scope(|scope| {
        scope.spawn(|| Channel::open(&name, small(), LONG).unwrap().send(b"real", LONG).unwrap());
        assert_eq!(*listener.accept(LONG).unwrap().recv(LONG).unwrap(), *b"real");
    });
}

#[test]
fn nonsense_in_a_cell_is_a_clear_error() {
    let cases: [(&[(usize, u64)], &str); 7] = [
        (&[(0, 999)], "a lap that has not begun"),
        (&[(0, 0xff00_0001 << 32)], "packet longer"),
        (&[(4, 5)], "starts no message"),
        (&[(5, u64::MAX)], "length past the limit"),
        (&[(6, 0xee)], "unknown kind"),
        (&[(6, 0xff02)], "too many dimensions"),
        (&[(6, 0x0202), (8, 7)], "does not fit its dtype and shape"),
    ];
    for (stores, what) in cases {
        let mut ring = Tamperable::new(small());
        ring.producer.send(&[0; 100], LONG).unwrap();
        stores.iter().for_each(|&(word, value)| ring.store_in_cell(0, word, value));
        fails!(ring.consumer.recv(LONG), Corrupt, what);
        fails!(ring.consumer.borrow(LONG), Corrupt, what);
    }
}

#[test]
fn a_length_that_runs_into_the_next_message_or_past_all_memory_is_refused() {
    let mut ring = Tamperable::new(small());
    (0..2).for_each(|_| ring.producer.send(&[0; 100], LONG).unwrap());
    ring.store_in_cell(0, 5, 1 << 47);
    fails!(ring.consumer.recv(LONG), OutOfMemory, 1u64 << 47);
    ring.store_in_cell(0, 5, 400);
    fails!(ring.consumer.recv(LONG), Corrupt, "shorter than its header");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_store_to_shared_memory_causes_a_panic(input in prop::collection::vec(any::<u8>(), 0..600)) {
        fuzz_ring(&input);
        fuzz_shares(&input);
    }

    #[test]
    fn no_handshake_causes_a_panic(
        kind in 0..15u32,
        value in prop_oneof![0..70u64, any::<u64>()],
        words in prop::collection::vec(prop_oneof![0..5u64, Just(64), any::<u64>()], 16),
    ) {
        fuzz_handshake(&frame(VERSION, kind, value, &words));
    }
}
