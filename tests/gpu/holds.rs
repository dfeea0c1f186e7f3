//! A failed receive that holds its stream.

use super::*;

#[test]
#[ignore = "needs a GPU"]
fn the_work_behind_a_failed_receive_waits_for_a_check_a_wait_or_a_drop() {
    let tools = tools();
    for (wait, len, way) in [(Wait::Spin, 8, 0), (Wait::Spin, 256, 1), (Wait::Park, 5000, 2), (Wait::Park, 8, 1)] {
        let ((tx, mut rx), mut target) = (stream_ends(&tools, on_gpu(), wait), tools.alloc(len).unwrap());
        rx.hold_on_failure().unwrap();
        drop(tx);
        rx.recv_into(&tools.stream, &mut target).unwrap();
        let behind = tools.stream.record_event(None).unwrap();
        std::thread::sleep(5 * SHORT);
        assert!(!behind.is_complete());
        match way {
            0 => fails!(rx.check(), Closed),
            1 => fails!(rx.synchronize(), Closed),
            _ => drop(rx),
        }
        behind.synchronize().unwrap();
    }
}
