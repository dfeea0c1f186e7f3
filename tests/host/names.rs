//! Meeting by name, bad geometry, limits, and what is left behind.

use std::os::unix::fs::PermissionsExt;
use std::sync::Barrier;

use nix::sys::resource::{Resource, setrlimit};
use warpring::{Channel, Consumer, Error, Gpu, Handles, Listener, Producer, RingSpec};

use crate::common::*;
use crate::fails;

fn files_in(scene: &Scene) -> usize {
    std::fs::read_dir(scene.folder()).unwrap().count()
}

/// With the scene's folder as the temporary one.
fn default_directory(scene: &Scene) -> String {
    scene.name(&format!("warpring-{}", nix::unistd::geteuid()))
}

#[test]
fn bad_geometry_names_its_cause_and_leaves_nothing() {
    let scene = Scene::new();
    let create = |spec| Producer::create(&scene.name("r"), spec);
    fails!(create(small().slots(3)), Invalid, "power of two, not 3");
    fails!(create(small().slots(0)), Invalid, "power of two, not 0");
    fails!(create(small().slot_bytes(0)), Invalid, "at least one byte");
    fails!(create(small().slots(1 << 21)), Limit, "number of slots", "1048576");
    fails!(create(small().slot_bytes(usize::MAX)), Limit, "slot size", "1073741824");
    fails!(create(small().slots(1 << 20).slot_bytes(1 << 30)), Limit, "ring size");
    fails!(create(small().handles(Handles::Ipc)), Invalid, "no GPU");
    fails!(create(small().gpu(999)), NoGpu);
    fails!(Consumer::create(&scene.name("r"), small().broadcast()), Invalid, "only a producer");
    fails!(Listener::bind(&scene.name("r"), small().broadcast()), Invalid, "broadcast");
    assert_eq!(files_in(&scene), 0);
}

#[test]
fn a_missing_driver_or_gpu_is_an_error_that_says_so() {
    let scene = Scene::new();
    let hidden = scene.role(|_| fails!(Gpu::new(0), NoGpu, "no usable GPU: "));
    hidden.start_with("", &[("CUDA_VISIBLE_DEVICES", "")]).finish();
}

#[test]
fn a_ring_that_cannot_fit_fails_at_create_with_the_bytes_needed() {
    let scene = Scene::new();
    scene.alone(|| {
        // SAFETY: no handler runs.
        unsafe { nix::sys::signal::signal(nix::sys::signal::SIGXFSZ, nix::sys::signal::SigHandler::SigIgn) }.unwrap();
        setrlimit(Resource::RLIMIT_FSIZE, 1 << 20, 1 << 20).unwrap();
        fails!(Producer::create(&scene.name("r"), RingSpec::new()), OutOfMemory, "4280320 bytes");
        fails!(
            Producer::create(&scene.name("r"), RingSpec::new().slots(256).slot_bytes(1 << 30)),
            OutOfMemory,
            "274878"
        );
    });
}

#[test]
fn a_bad_name_is_refused_with_the_reason() {
    let scene = Scene::new();
    let create = |name: &str| Producer::create(name, small());
    fails!(create(""), Invalid, "empty");
    fails!(create("a\0b"), Invalid, "NUL");
    fails!(create(".."), Invalid, "directory");
    fails!(create(&scene.name("folder/")), Invalid, "directory");
    fails!(create(&scene.name(&"n".repeat(201))), Limit, "name's length", "200");
    fails!(create(&scene.name("missing/r")), Os, "missing/r", "No such file");
    fails!(Consumer::open(&scene.name("absent"), SHORT), TimedOut, "absent", "to be created");
}

#[test]
fn a_name_never_destroys_a_file_or_another_program_s_socket() {
    let scene = Scene::new();
    std::fs::write(scene.name("notes"), "precious").unwrap();
    fails!(Producer::create(&scene.name("notes"), small()), Invalid, "not a socket");
    assert_eq!(std::fs::read(scene.name("notes")).unwrap(), b"precious");
    let _other = std::os::unix::net::UnixListener::bind(scene.name("other")).unwrap();
    fails!(Producer::create(&scene.name("other"), small()), NameInUse);
    assert_eq!(files_in(&scene), 2);
}

#[test]
fn any_legal_name_or_directory_works() {
    let scene = Scene::new();
    let deep = scene.name(&format!("{} é/{}", "d".repeat(120), "e".repeat(120)));
    let in_directory = scene.role(|_| {
        for name in ["with space", "ünï-çödé", "-dash", ".dot", "new\nline", &"n".repeat(200)] {
            let (mut tx, mut rx) = ends(name, small());
            tx.send(name.as_bytes(), LONG).unwrap();
            assert_eq!(*rx.recv(LONG).unwrap(), *name.as_bytes());
        }
    });
    in_directory.start_with("", &[("WARPRING_DIR", &deep)]).finish();
    assert_eq!(std::fs::read_dir(&deep).unwrap().count(), 0);
    in_directory.start_with("", &[("WARPRING_DIR", ""), ("TMPDIR", &scene.name(""))]).finish();
    assert_eq!(std::fs::metadata(default_directory(&scene)).unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn processes_meet_whatever_their_runtime_folders() {
    let scene = Scene::new();
    let end = scene.role(|side| match side {
        "sends" => {
            let mut tx = Producer::open("r", LONG).unwrap();
            tx.send(b"met", LONG).unwrap();
        }
        _ => assert_eq!(*Consumer::create("r", small()).unwrap().recv(LONG).unwrap(), *b"met"),
    });
    let here = scene.name("");
    let start =
        |side, runtime| end.start_with(side, &[("WARPRING_DIR", ""), ("TMPDIR", &here), ("XDG_RUNTIME_DIR", runtime)]);
    for other in [&here, "/proc/no/such/user"] {
        [start("sends", other), start("receives", "")].into_iter().for_each(Peer::finish);
    }
}

#[test]
fn a_default_directory_that_others_can_write_is_refused() {
    let scene = Scene::new();
    let user = scene.role(|_| fails!(Producer::create("r", small()), Os, "WARPRING_DIR", "another user"));
    std::fs::create_dir(default_directory(&scene)).unwrap();
    std::fs::set_permissions(default_directory(&scene), PermissionsExt::from_mode(0o777)).unwrap();
    user.start_with("", &[("WARPRING_DIR", ""), ("TMPDIR", &scene.name(""))]).finish();
}

#[test]
fn the_wrong_kind_of_opener_is_told_what_to_use() {
    let scene = Scene::new();
    let _ends = ends(&scene.name("r"), small());
    let _listener = Listener::bind(&scene.name("l"), small()).unwrap();
    fails!(Consumer::open(&scene.name("r"), LONG), Refused, "its consumer already");
    fails!(Producer::open(&scene.name("r"), SHORT), Refused, "its producer already");
    fails!(Channel::open(&scene.name("r"), small(), LONG), Refused, "single ring");
    fails!(Consumer::open(&scene.name("l"), LONG), Refused, "`Channel`");
}

#[test]
fn of_racing_creators_exactly_one_wins() {
    let scene = Scene::new();
    let (name, start) = (scene.name("r"), Barrier::new(6));
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let racers: Vec<_> =
            (0..6).map(|_| scope.spawn(|| (start.wait(), Producer::create(&name, small())).1)).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).collect()
    });
    assert_eq!(outcomes.iter().filter(|outcome| outcome.is_ok()).count(), 1);
    assert_eq!(outcomes.iter().filter(|outcome| matches!(outcome, Err(Error::NameInUse { .. }))).count(), 5);
}

#[test]
fn a_killed_creator_s_name_is_reclaimed_with_another_geometry() {
    let scene = Scene::new();
    let creator = scene.role(|_| {
        say("starting");
        loop {
            drop(ends(&scene.name("r"), small()));
        }
    });
    for step in 0..40 {
        let mut creator = creator.start("");
        creator.hear();
        std::thread::sleep(std::time::Duration::from_micros(step * 37));
        creator.kill();
        assert_eq!(ends(&scene.name("r"), small().slots(32)).1.info().slots(), 32);
    }
    assert_eq!(files_in(&scene), 0);
}

#[test]
fn the_next_process_to_take_any_name_removes_what_killed_ones_left() {
    let scene = Scene::new();
    let holder = scene.role(|name| {
        let _held = Producer::create(&scene.name(name), small()).unwrap();
        say("holding");
        std::thread::sleep(LONG);
    });
    let mut holders = ["lives", "dies", "dies too"].map(|name| holder.start(name));
    holders.iter_mut().for_each(|holder| _ = holder.hear());
    let [alive, dead @ ..] = holders;
    dead.into_iter().for_each(Peer::kill);
    std::fs::write(scene.name("notes"), "precious").unwrap();
    std::fs::write(scene.name(".notes.warpring-lock"), "").unwrap();
    assert_eq!(files_in(&scene), 8);
    drop(Producer::create(&scene.name("another"), small()).unwrap());
    assert_eq!(files_in(&scene), 3);
    assert_eq!(std::fs::read(scene.name("notes")).unwrap(), b"precious");
    Consumer::open(&scene.name("lives"), LONG).unwrap();
    alive.kill();
}

#[test]
#[ignore = "needs root, to become another user"]
fn another_user_can_take_a_name_once_its_holder_is_killed() {
    let scene = Scene::new();
    let holder = scene.role(|_| {
        nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o077));
        let _held = Producer::create(&scene.name("r"), small()).unwrap();
        say("holding");
        std::thread::sleep(LONG);
    });
    let stranger = scene.role(|outcome| {
        nix::unistd::setuid(65534.into()).unwrap();
        match outcome {
            "in use" => fails!(Producer::create(&scene.name("r"), small()), NameInUse),
            "sticky" => fails!(Producer::create(&scene.name("r"), small()), Os, "another user's dead process"),
            _ => drop(ends(&scene.name("r"), small())),
        }
    });
    let try_with = |mode, outcome| {
        std::fs::set_permissions(scene.folder(), PermissionsExt::from_mode(mode)).unwrap();
        stranger.start(outcome).finish();
    };
    let mut holder = holder.start("");
    holder.hear();
    try_with(0o777, "in use");
    holder.kill();
    try_with(0o1777, "sticky");
    try_with(0o777, "free");
    assert_eq!(files_in(&scene), 0);
}

#[test]
fn a_name_is_free_once_either_end_has_gone() {
    let scene = Scene::new();
    let (old_creator, opener) = ends(&scene.name("r"), small());
    drop(opener);
    let (mut tx, mut rx) = ends(&scene.name("r"), small());
    drop(old_creator);
    fails!(Producer::create(&scene.name("r"), small()), NameInUse);
    tx.send(b"new", LONG).unwrap();
    assert_eq!(*rx.recv(LONG).unwrap(), *b"new");
}

#[test]
fn two_hundred_cycles_leave_no_descriptor_mapping_or_file() {
    let scene = Scene::new();
    scene.alone(|| {
        let cycle = || {
            drop(ends(&scene.name("r"), small()));
            drop(ends(&scene.name("b"), small().broadcast()));
            let name = scene.name("c");
            std::thread::scope(|scope| {
                scope.spawn(|| Channel::open(&name, small(), LONG).unwrap());
                Channel::create(&name, small(), LONG).unwrap();
            });
            (std::fs::read_dir("/proc/self/fd").unwrap().count(), ring_resources())
        };
        let baseline = cycle();
        assert_eq!(baseline.1, (0, 0));
        (0..200).for_each(|_| assert_eq!(cycle(), baseline));
        assert_eq!(files_in(&scene), 0);
    });
}

#[test]
#[ignore = "needs root, to become another user"]
fn another_user_is_refused_unless_the_creator_allows_it() {
    let scene = Scene::new();
    let stranger = scene.role(|_| {
        nix::unistd::setuid(65534.into()).unwrap();
        fails!(Consumer::open(&scene.name("private"), LONG), Refused, "another user");
        fails!(Consumer::open(&scene.name("loosened"), LONG), Refused, "another user");
        assert_eq!(*Consumer::open(&scene.name("shared"), LONG).unwrap().recv(LONG).unwrap(), *b"hi");
    });
    std::fs::set_permissions(scene.folder(), PermissionsExt::from_mode(0o755)).unwrap();
    let _private = ["private", "loosened"].map(|name| Producer::create(&scene.name(name), small()).unwrap());
    std::fs::set_permissions(scene.name("loosened"), PermissionsExt::from_mode(0o777)).unwrap();
    let mut shared = Producer::create(&scene.name("shared"), small().allow_other_users()).unwrap();
    shared.send(b"hi", LONG).unwrap();
    stranger.start("").finish();
}

#[test]
#[ignore = "needs root, for namespaces"]
fn a_peer_that_shares_only_the_directory_and_has_no_dev_shm_works() {
    let scene = Scene::new();
    let mut rx = Consumer::create(&scene.name("r"), RingSpec::new()).unwrap();
    let script = r#"mount -t tmpfs -o size=4k none /dev/shm && echo contained | "$0" send "$1""#;
    let mut command = std::process::Command::new("unshare");
    command.args([
        "--pid",
        "--fork",
        "--mount-proc",
        "--ipc",
        "--net",
        "sh",
        "-c",
        script,
        crate::cli::PROGRAM,
        &scene.name("r"),
    ]);
    let mut contained = command.spawn().unwrap();
    assert_eq!(*rx.recv(LONG).unwrap(), *b"contained\n");
    assert!(rx.recv(LONG).unwrap().is_empty());
    assert!(contained.wait().unwrap().success());
}
