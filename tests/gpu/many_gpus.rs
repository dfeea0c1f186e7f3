//! Across a real link.

use warpring::Handles;

use super::*;

/// The peer sees the GPUs in the other order, so only UUIDs can match them.
#[test]
#[ignore = "needs two GPUs with peer access"]
fn messages_cross_the_link_in_both_placements() {
    let scene = Scene::new();
    let kinds = [Handles::Vmm, Handles::Ipc].map(|handles| [0, 1].map(|gpu| small().gpu(gpu).handles(handles)));
    let cases = || {
        kinds
            .as_flattened()
            .iter()
            .flat_map(|&spec| [Drive::Spin, Drive::Park, Drive::Kernel].map(|drive| (spec, drive)))
            .enumerate()
    };
    let lengths = || (0..).zip([8, 16, 200, 5000, 1 << 20].repeat(20));
    let producer = scene.role(|_| {
        let tools = tools();
        for (ring, (_, drive)) in cases() {
            let tx = Producer::open(&scene.name(&ring.to_string()), LONG).unwrap();
            let mut tx = AnyProducer::new(tx, drive, Some(&tools), LONG).unwrap();
            lengths().for_each(|(seed, length)| tx.send(&filled(length, seed), 0).unwrap());
            tx.close(LONG).unwrap();
        }
    });
    let uuids =
        [1, 0].map(|ordinal| Producer::create(&scene.name("probe"), small().gpu(ordinal)).unwrap().info().to_string());
    let visible = uuids.map(|info| info[info.find("GPU-").unwrap()..][..40].to_owned()).join(",");
    let (producer, tools) = (producer.start_with("", &[("CUDA_VISIBLE_DEVICES", &visible)]), tools());
    for (ring, (spec, drive)) in cases() {
        let rx = Consumer::create(&scene.name(&ring.to_string()), spec).unwrap();
        let mut rx = AnyConsumer::new(rx, drive, Some(&tools), LONG).unwrap();
        lengths().for_each(|(seed, length)| assert!(is_filled(&rx.recv(length).unwrap(), seed)));
    }
    producer.finish();
}
