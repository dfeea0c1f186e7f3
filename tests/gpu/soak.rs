//! Many messages of mixed sizes between two processes. `WARPRING_SOAK_MESSAGES` sets how many.

use warpring::Handles;

use super::*;

fn soak(handles: Handles) {
    let (scene, count) = (Scene::lasting(LONG * 20), setting("WARPRING_SOAK_MESSAGES", 200_000));
    let producer = scene.role(|_| {
        let tools = tools();
        let kernel = UserKernels::new(&tools).get("soak_send");
        let tx = Producer::open(&scene.name("r"), LONG).unwrap().for_kernels(&tools.gpu).unwrap();
        kernel.launch(&tools.stream, (1, 1), Some(tx.config()), &[count]);
        tools.stream.synchronize().unwrap();
        tx.close(LONG).unwrap();
    });
    let (producer, tools) = (producer.start(""), tools());
    let (kernel, results) = (UserKernels::new(&tools).get("soak_recv"), tools.stream.alloc_zeros::<u64>(3).unwrap());
    let rx = Consumer::create(&scene.name("r"), on_gpu().slots(1024).slot_bytes(64).handles(handles)).unwrap();
    let rx = rx.for_kernels(&tools.gpu).unwrap();
    assert_eq!(rx.info().handles(), Some(handles));
    kernel.launch(&tools.stream, (1, 1), Some(rx.config()), &[tools.address(&results)]);
    // Received, wrong, and `Status::Closed`.
    assert_eq!(tools.stream.clone_dtoh(&results).unwrap(), [count, 0, 1]);
    producer.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn no_message_is_lost_repeated_reordered_or_torn_over_vmm() {
    soak(Handles::Vmm);
}

#[test]
#[ignore = "needs a GPU"]
fn no_message_is_lost_repeated_reordered_or_torn_over_legacy_ipc() {
    soak(Handles::Ipc);
}
