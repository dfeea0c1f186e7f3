use super::*;
use crate::Handles;
use crate::cli::any_end::Drive;
use crate::cli::bench::Case;

/// Every path and call has passed.
fn machine(gpus: usize) -> Report {
    let device = |ordinal| {
        let peers: Vec<_> = (0..gpus).filter(|&peer| peer != ordinal).collect();
        json!({ "ordinal": ordinal, "name": "H100", "uuid": "GPU-1", "vmm": true, "peer_access": peers })
    };
    let paths = (0..gpus * gpus).flat_map(|pair| {
        let (producer, consumer, from, to) = (Drive::Spin, Drive::Spin, pair / gpus, pair % gpus);
        [None, Some(Handles::Vmm)].map(|handles| (Path { handles, producer, consumer, from, to }, None))
    });
    let call = |case, bytes, us, nccl_us| CheckedCall { case, bytes, us: Ok(us), nccl_us };
    let group = CheckedGroup {
        gpus: super::super::groups::deal(gpus).remove(0),
        path: Some(("spin".into(), "each rank has a GPU of its own".into())),
        calls: vec![
            call(Case::AllReduce, 16 << 10, 4.0, Some(10.0)),
            call(Case::Gather, 32 << 20, 200.0, Some(150.0)),
            call(Case::AllReduceRmsNorm, 1 << 20, 12.5, None),
        ],
        error: None,
        tuning: vec![],
        nccl_error: None,
    };
    Report {
        cuda: Some("13.0".into()),
        no_gpu: None,
        devices: (0..gpus).map(device).collect(),
        nccl: Ok("2.32.3".into()),
        rings: Rings { paths: paths.collect(), error: None },
        groups: vec![group],
    }
}

fn text(report: &Report) -> String {
    report.to_lines(&report.verdict(false)).join("\n")
}

#[test]
fn eight_gpus_fit_on_a_page_with_every_failure() {
    let mut report = machine(8);
    report.rings.paths[3].1 = Some("no link".into());
    report.groups[0].calls[1].us = Err("rank 3 died".into());
    let expected = format!(
        "\
warpring:  {VERSION}
driver:    CUDA 13.0
GPU 0:     H100, GPU-1, VMM and IPC handles, peer access to [1,2,3,4,5,6,7]
GPU 1:     H100, GPU-1, VMM and IPC handles, peer access to [0,2,3,4,5,6,7]
GPU 2:     H100, GPU-1, VMM and IPC handles, peer access to [0,1,3,4,5,6,7]
GPU 3:     H100, GPU-1, VMM and IPC handles, peer access to [0,1,2,4,5,6,7]
GPU 4:     H100, GPU-1, VMM and IPC handles, peer access to [0,1,2,3,5,6,7]
GPU 5:     H100, GPU-1, VMM and IPC handles, peer access to [0,1,2,3,4,6,7]
GPU 6:     H100, GPU-1, VMM and IPC handles, peer access to [0,1,2,3,4,5,7]
GPU 7:     H100, GPU-1, VMM and IPC handles, peer access to [0,1,2,3,4,5,6]
NCCL:      2.32.3
group:     8 ranks on GPUs 0 to 7; they spin (each rank has a GPU of its own)

Rings
gpu-vmm  63 of 64 paths ok
host     64 of 64 paths ok
gpu-vmm  stream-spin to stream-spin GPU 0 to 1  FAILED: no link

Collectives, 8 ranks on GPUs 0 to 7
call                      size  warpring µs     NCCL µs  NCCL/warpring
all-reduce              16 KiB         4.00       10.00           2.50  ok
gather                  32 MiB            -      150.00              -  FAILED: rank 3 died
all-reduce-rms-norm      1 MiB        12.50           -              -  ok

result:    FAILED: 1 of 128 paths failed; 1 of 3 collective calls failed"
    );
    assert_eq!(text(&report), expected);
    let json = report.to_json(false);
    assert_eq!((&json["gpus"], json["paths"].as_array().unwrap().len()), (&json!(8), 128));
    assert_eq!(
        json["groups"][0]["calls"][1],
        json!({ "case": "gather", "bytes": 32 << 20, "ok": false, "error": "rank 3 died", "us": null, "nccl_us": 150.0 })
    );
}

#[test]
fn one_gpu_lists_its_paths_and_nccl_s_refusal_is_no_failure() {
    let mut report = machine(1);
    report.groups[0].calls.iter_mut().for_each(|call| call.nccl_us = None);
    report.groups[0].nccl_error = Some("Duplicate GPU detected".into());
    let text = text(&report);
    assert!(text.contains("\nhost     stream-spin to stream-spin GPU 0 to 0  ok\n"), "{text}");
    assert!(text.contains("2 ranks on GPU 0\n") && !text.contains("NCCL µs"), "{text}");
    assert!(text.ends_with("NCCL stopped: Duplicate GPU detected\n\nresult:    ok"), "{text}");
}

#[test]
fn a_group_that_did_not_start_is_a_failure() {
    let mut report = machine(2);
    report.groups[0].calls.clear();
    report.groups[0].error = Some("out of memory".into());
    let text = text(&report);
    assert!(text.ends_with("0 to 1\nFAILED: out of memory\n\nresult:    FAILED: 1 of 1 groups failed"), "{text}");
}
