//! A GPU for each process, real or virtual. `WARPRING_TEST_GPUS` says how many there are.

use cudarc::driver::sys;
use warpring::bindings::tagged::{Buffer, Element};
use warpring::bindings::{Communicator, GroupOptions, Member};
use warpring::{Channel, DType, Gpu, Handles, Op};

use super::collectives::*;
use super::machine::*;
use super::*;

const LENGTHS: [usize; 5] = [8, 16, 200, 5000, 20_001];

fn last_gpu() -> usize {
    assert!(gpu_count() >= 2, "set WARPRING_TEST_GPUS to the number of GPUs, or skip `many_gpus`");
    gpu_count() - 1
}

/// What an error says if the last GPU cannot use such memory on the first.
fn ring_refusal(handles: Handles) -> Option<&'static str> {
    match (&*links(), is_alone(), handles) {
        ("islands" | "none", false, _) => Some("has no peer access"),
        ("islands" | "none", true, _) | ("legacy", true, Handles::Vmm) => Some("which this process cannot see"),
        ("false", ..) => Some("its stores do not arrive"),
        _ if shares_nothing() => Some("the driver will not"),
        _ => None,
    }
}

/// Why a group of all the GPUs takes a slower path, if it does.
fn slower_path() -> Option<&'static str> {
    match (&*links(), is_alone()) {
        ("islands" | "none", false) => Some("no peer access to another's, so the buffers are in host memory"),
        ("islands" | "none", true) => Some("neither see nor map another's GPU, so the buffers are in host memory"),
        ("false", _) => Some("loses its stores, so the buffers are in host memory"),
        ("legacy", true) => Some("legacy IPC"),
        _ if has_quirk("no-vmm") => Some("legacy IPC"),
        _ if shares_nothing() => Some("will not share some rank's GPU memory, so the buffers are in host memory"),
        _ => None,
    }
}

fn send_all(mut tx: AnyProducer) {
    (0..).zip(LENGTHS).for_each(|(seed, length)| tx.send(&filled(length, seed), 0).unwrap());
    tx.close(LONG).unwrap();
}

fn recv_all(mut rx: AnyConsumer) {
    (0..).zip(LENGTHS).for_each(|(seed, length)| assert!(is_filled(&rx.recv(length).unwrap(), seed)));
}

#[test]
#[ignore = "needs two GPUs"]
fn a_ring_crosses_the_link_either_way_or_says_why_it_cannot() {
    let scene = Scene::new();
    let memories = [Some(Handles::Vmm), Some(Handles::Ipc), None].into_iter();
    let ways = [Drive::Spin, Drive::Park, Drive::Kernel].map(|drive| [(drive, true), (drive, false)]);
    let cases = || memories.clone().flat_map(|handles| ways.as_flattened().iter().map(move |&way| (handles, way)));
    let opener = scene.role(|_| {
        let (tools, _) = (tools(), warnings::keep());
        for (ring, (handles, (drive, opener_sends))) in cases().enumerate() {
            pause();
            let (name, tools) = (scene.name(&ring.to_string()), Some(&tools));
            let work = || -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
                match opener_sends {
                    true => AnyProducer::new(Producer::open(&name, LONG)?, drive, tools, LONG).map(send_all),
                    false => AnyConsumer::new(Consumer::open(&name, LONG)?, drive, tools, LONG).map(recv_all),
                }
            };
            let refusal = handles.and_then(ring_refusal);
            match refusal {
                Some(text) => fails!(work(), NoGpu, text, "use a host ring"),
                None => work().unwrap(),
            }
            let reads_over_the_link = handles.is_some() && refusal.is_none() && !opener_sends;
            warnings::expect(reads_over_the_link.then_some("is not on its consumer's GPU"));
            say("done");
        }
        assert_only_own_gpu_is_open();
    });
    let (mut opener, tools) = (opener.start_at(last_gpu(), ""), tools());
    for (ring, (handles, (drive, opener_sends))) in cases().enumerate() {
        let (name, spec) =
            (scene.name(&ring.to_string()), handles.map_or(small(), |handles| on_gpu().handles(handles)));
        let works = handles.and_then(ring_refusal).is_none();
        if opener_sends {
            let rx = AnyConsumer::new(Consumer::create(&name, spec).unwrap(), drive, Some(&tools), LONG).unwrap();
            opener.nudge();
            let _kept = if works { (recv_all(rx), None).1 } else { Some(rx) };
            opener.hear();
        } else {
            let tx = AnyProducer::new(Producer::create(&name, spec).unwrap(), drive, Some(&tools), LONG).unwrap();
            opener.nudge();
            let _kept = if works { (send_all(tx), None).1 } else { Some(tx) };
            opener.hear();
        }
    }
    opener.finish();
}

fn is_on_own_gpu(address: u64) -> bool {
    let (mut ordinal, attribute) = (-1i32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    // SAFETY: that attribute is one integer.
    unsafe { sys::cuPointerGetAttribute((&raw mut ordinal).cast(), attribute, address) }.result().unwrap();
    ordinal == own_gpu() as i32
}

/// Whether the sequence words, the gating words and the slots are on this process's GPU.
fn are_local(config: RingConfig) -> [bool; 3] {
    // SAFETY: the CUDA header gives its layout, which has no padding.
    let words: [u64; 10] = unsafe { std::mem::transmute(config) };
    [3, 4, 5].map(|index| is_on_own_gpu(words[index]))
}

#[test]
#[ignore = "needs two GPUs"]
fn both_ends_of_a_channel_poll_their_own_gpu_and_store_to_the_other() {
    let (scene, is_linked) = (Scene::new(), ring_refusal(Handles::Vmm).is_none());
    let side = scene.role(|side| {
        // With no link, the rings must not swap their rows: a CPU can still send into a stream end's ring.
        let (tools, name, is_first) = (tools(), scene.name("c"), side == "0");
        let spec = if is_linked || (!is_alone() && links() != "false") { on_gpu() } else { small() }
            .slots(if is_first { 4 } else { 32 });
        let connect = || if is_first { Channel::create(&name, spec, LONG) } else { Channel::open(&name, spec, LONG) };
        if is_linked {
            let (tx, rx) = connect().unwrap().split();
            let (tx, rx) = (tx.for_kernels(&tools.gpu).unwrap(), rx.for_kernels(&tools.gpu).unwrap());
            assert_eq!((are_local(tx.config()), are_local(rx.config())), ([false, true, false], [true, false, true]));
            say("placed");
            pause();
        }
        let senders = if is_linked { &Drive::ALL[..] } else { &[Drive::Cpu] };
        for (&sender, receiver) in senders.iter().zip(Drive::ALL.into_iter().rev()) {
            let (tx, rx) = connect().unwrap().split();
            let tx = AnyProducer::new(tx, sender, Some(&tools), LONG).unwrap();
            let rx = AnyConsumer::new(rx, receiver, Some(&tools), LONG).unwrap();
            if is_first {
                (send_all(tx), recv_all(rx))
            } else {
                (recv_all(rx), send_all(tx))
            };
        }
        if is_linked {
            assert_only_own_gpu_is_open();
        }
    });
    let mut sides = [side.start_at(0, 0), side.start_at(last_gpu(), 1)];
    if is_linked {
        sides.iter_mut().for_each(|side| _ = side.hear());
        sides.iter_mut().for_each(Peer::nudge);
    }
    sides.into_iter().for_each(Peer::finish);
}

#[test]
#[ignore = "needs two GPUs"]
fn a_group_of_every_gpu_is_exact_on_the_best_path_and_warns_of_a_slower_one() {
    on_every_rank(&[last_gpu() + 1], true, |join| {
        warnings::keep();
        let mut group = join();
        let ((wait, reason), (rank, size)) = (group.gpu.as_ref().unwrap().0.wait_mode(), group.place());
        let usual = if has_quirk("watchdog") { (Wait::Park, "watchdog") } else { (Wait::Spin, "a GPU of its own") };
        assert!(wait == usual.0 && reason.contains(slower_path().unwrap_or(usual.1)), "{reason}");
        warnings::expect(slower_path());
        if let (Some(records), None | Some("legacy IPC")) = (records(), slower_path()) {
            assert!((0..size).all(|owner| records.contains(&format!("access {rank} {owner}"))), "{records:?}");
        }
        for (skew, len) in [(0, 0), (1, 1001), (0, 70_000), (3, 300_001)] {
            group.skew = skew;
            moves(&mut group, len);
        }
        // Long enough to be relayed in several batches.
        let (len, root) = (700_003, size - 1);
        let halves = |rank: usize| floats(rank, len).into_iter().map(|value| value * 0.5).collect();
        let (own, sum) = (floats(rank, len), sum_in_rank_order(size, halves));
        group.expect(Call::Reduce(root, Op::PreMulSum(0.5)), own.clone(), &[], if rank == root { &sum } else { &own });
        group.expect(Call::Broadcast(root), own, &[], &floats(root, len));
        operations(&mut group, 33);
        sends(&mut group);
        // A ring that lay on its sender's GPU would have been warned of.
        warnings::expect(None);
        rms_norm::matches_the_cpu::<f32>(&mut group, 1e-5);
    });
}

#[test]
#[ignore = "needs two GPUs"]
fn a_wish_for_peer_access_is_met_or_refused_with_the_cause() {
    on_every_rank(&[last_gpu() + 1], false, |join| {
        // SAFETY: no other thread reads the environment yet.
        unsafe { std::env::set_var("WARPRING_PATH", "peer") };
        let (mut host, tools) = (join().host, tools());
        match slower_path().and_then(|path| path.strip_suffix(", so the buffers are in host memory")) {
            Some(cause) => fails!(host.for_streams(&tools.gpu, LONG), NoGpu, "WARPRING_PATH", cause),
            None => drop(host.for_streams(&tools.gpu, LONG).unwrap()),
        }
    });
}

/// What the PyTorch backend's `send` and `recv` use.
#[test]
#[ignore = "needs two GPUs"]
fn a_tagged_message_is_stored_into_its_receiver_s_gpu_or_goes_through_the_host_with_a_warning() {
    const BYTES: usize = (3 << 20) + 8;
    let scene = Scene::new();
    let role = scene.role(|rank| {
        let (tools, rank, _) = (tools(), rank.parse().unwrap(), warnings::keep());
        let group =
            Communicator::join(Member::new(&scene.name("g"), rank, 2).unwrap(), GroupOptions::on(None).unwrap(), LONG)
                .unwrap();
        let (matcher, values) = (group.matcher().unwrap().clone(), upload(&tools, BYTES, rank as u64));
        // SAFETY: the values and the toolbox outlive the transfer.
        let buffer = unsafe {
            let buffer = Buffer::new(tools.address(&values), BYTES, Element::of(DType::U8));
            buffer.unwrap().on_gpu(tools.gpu, &tools.raw_stream()).unwrap()
        };
        let transfer = if rank == 0 { matcher.recv(buffer, Some(1), 7, None) } else { matcher.send(buffer, 0, 7) };
        assert!(matcher.wait(&transfer.unwrap(), None, LONG).unwrap() && is_filled(&download(&tools, &values), 1));
        let refusal = ring_refusal(Handles::Vmm);
        if has_quirk("no-vmm") {
            assert_eq!(warnings::take().iter().any(|warning| warning.contains("legacy IPC")), rank == 0);
        }
        warnings::expect(refusal.filter(|_| rank == usize::from(!has_quirk("no-export"))));
        if let (Some(records), None, false) = (records(), refusal, has_quirk("no-vmm")) {
            let owners: Vec<_> =
                records.iter().filter_map(|line| line.strip_prefix("access ")?.split(' ').nth(1)).collect();
            // The first is the rank's own, which it maps to learn whether unmapping waits.
            assert_eq!(owners[1..], ["0"; 2]);
        }
        assert_only_own_gpu_is_open();
        group.mesh().barrier_apart(LONG).unwrap();
    });
    [role.start_at(0, 0), role.start_at(last_gpu(), 1)].into_iter().for_each(Peer::finish);
}

#[test]
#[ignore = "needs two GPUs"]
fn memory_that_the_driver_will_not_share_by_vmm_goes_by_legacy_ipc_or_says_so() {
    let scene = Scene::new();
    let opener = scene.role(|_| {
        let tools = tools();
        let opened = Producer::open(&scene.name("r"), LONG).and_then(|tx| tx.for_streams(&tools.gpu));
        match shares_nothing() {
            true => fails!(opened, NoGpu, "will not map it", "use a host ring"),
            false => opened.unwrap().send(&tools.stream, &upload(&tools, 999, 1)).unwrap(),
        }
    });
    let created = Consumer::create(&scene.name("r"), on_gpu());
    if has_quirk("no-export") {
        return fails!(created, NoGpu, "will not share memory", "use a host ring");
    }
    let mut rx = created.unwrap();
    assert_eq!(rx.info().handles(), Some(if has_quirk("no-vmm") { Handles::Ipc } else { Handles::Vmm }));
    opener.start_at(0, "").finish();
    assert!(shares_nothing() || is_filled(&rx.recv(LONG).unwrap(), 1));
}

#[test]
#[ignore = "needs a virtual link that hangs"]
fn a_link_that_hangs_is_an_error_that_names_the_likely_cause() {
    let scene = Scene::new();
    let opener = scene.role(|_| {
        let (tools, tx) = (tools(), Producer::open(&scene.name("r"), LONG).unwrap());
        fails!(tx.for_streams(&tools.gpu), NoGpu, "did not return", "ACS");
    });
    let _rx = Consumer::create(&scene.name("r"), on_gpu()).unwrap();
    opener.start_at(last_gpu(), "").finish();
}

/// A copy between two GPUs may run on either.
#[test]
#[ignore = "needs two GPUs"]
fn a_pool_and_a_slot_in_use_are_mapped_for_every_linked_gpu_with_no_context_there() {
    Scene::new().alone(|| {
        let (tools, own) = (tools(), own_gpu());
        let grants = || records().map(|lines| lines.iter().filter(|line| *line == "access 0 1").count());
        let expect = |count: usize| {
            let is_linked = !is_alone() && links() != "none" && (links() != "islands" || gpu_count() > 2);
            assert!(grants().is_none_or(|found| found == if is_linked { count } else { 0 }), "{:?}", records());
        };
        let (mut tx, _rx) = stream_ends(&tools, on_gpu(), Wait::Spin);
        expect(0);
        tx.reserve(&tools.stream, 8).unwrap().publish().unwrap();
        expect(1);
        let _buffer = warpring::MemoryPool::on_gpu(&Gpu::new(own).unwrap()).alloc(4096).unwrap();
        expect(2);
        assert_only_own_gpu_is_open();
    });
}

/// Never under MPS, where killing one client can take down the others.
#[test]
#[ignore = "needs two GPUs"]
fn a_killed_rank_is_named_on_every_gpu() {
    a_killed_rank_is_named(last_gpu() + 1, true);
}

/// The peer sees the GPUs in the other order, so only UUIDs can match them.
#[test]
#[ignore = "needs two GPUs with peer access"]
fn a_ring_may_lie_on_either_gpu() {
    let scene = Scene::new();
    let kinds = [Handles::Vmm, Handles::Ipc].map(|handles| [0, 1].map(|gpu| small().gpu(gpu).handles(handles)));
    // The real driver gives one card no peer access to itself, which the last kind needs within the consumer.
    let kinds = &kinds.as_flattened()[..if std::env::var("WARPRING_TEST_RECORDS").is_ok() { 3 } else { 4 }];
    let drives = [Drive::Spin, Drive::Park, Drive::Kernel];
    let cases = || kinds.iter().flat_map(|&spec| drives.map(|drive| (spec, drive))).enumerate();
    let lengths = || (0..).zip([8, 16, 200, 5000, 100_000].repeat(2));
    let producer = scene.role(|_| {
        let tools = Toolbox::new(0).unwrap();
        for (ring, (_, drive)) in cases() {
            let tx = Producer::open(&scene.name(&ring.to_string()), LONG).unwrap();
            let mut tx = AnyProducer::new(tx, drive, Some(&tools), LONG).unwrap();
            lengths().for_each(|(seed, length)| tx.send(&filled(length, seed), 0).unwrap());
            tx.close(LONG).unwrap();
        }
    });
    // It opens a context on both.
    let consumer = scene.role(|_| {
        let uuids = [1, 0]
            .map(|ordinal| Producer::create(&scene.name("probe"), small().gpu(ordinal)).unwrap().info().to_string());
        let visible = uuids.map(|info| info[info.find("GPU-").unwrap()..][..40].to_owned()).join(",");
        let (producer, tools) =
            (producer.start_with("", &[("CUDA_VISIBLE_DEVICES", &visible)]), Toolbox::new(0).unwrap());
        for (ring, (spec, drive)) in cases() {
            let rx = Consumer::create(&scene.name(&ring.to_string()), spec).unwrap();
            let mut rx = AnyConsumer::new(rx, drive, Some(&tools), LONG).unwrap();
            lengths().for_each(|(seed, length)| assert!(is_filled(&rx.recv(length).unwrap(), seed)));
        }
        producer.finish();
    });
    consumer.start("").finish();
}
