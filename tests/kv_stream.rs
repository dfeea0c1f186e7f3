//! The `kv_stream` example on host memory, run as its users run it.

#[path = "common/example.rs"]
mod example;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use half::{bf16, f16};
use serde_json::{Value, json};

const THIRD_PARTY: [&str; 6] = ["turbo3", "turbo4", "turbo3_tcq", "qjl", "polar", "polar_qjl"];

fn kv_stream() -> Command {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| example::example("kv_stream").get_program().into());
    let mut command = Command::new(&*PROGRAM);
    command.arg("--host");
    command
}

fn run_text(fixture: &str, codebook: Option<&Value>) -> (bool, String) {
    let (folder, mut command) = (tempfile::tempdir().unwrap(), kv_stream());
    for (flag, text) in [("fixture", Some(fixture.to_owned())), ("codebook", codebook.map(Value::to_string))] {
        if let Some(text) = text {
            std::fs::write(folder.path().join(flag), text).unwrap();
            command.arg(format!("--{flag}")).arg(folder.path().join(flag));
        }
    }
    example::run(&mut command)
}

#[track_caller]
fn assert_passes(fixture: &Value, codebook: Option<&Value>) {
    let (passed, output) = run_text(&fixture.to_string(), codebook);
    let count = fixture["expected_scores"].as_array().unwrap().len();
    assert!(passed && output.contains(&format!("all {count} match")), "{output}");
}

#[track_caller]
fn assert_fails(fixture: &Value, codebook: Option<&Value>, complaint: &str) {
    let (passed, output) = run_text(&fixture.to_string(), codebook);
    assert!(!passed && output.contains(complaint) && !output.contains("panicked"), "wanted {complaint}: {output}");
}

fn with(fixture: &Value, pointer: &str, value: Value) -> Value {
    let mut changed = fixture.clone();
    *changed.pointer_mut(pointer).unwrap() = value;
    changed
}

/// Inverts one byte of codes in that row.
fn corrupted(fixture: &Value, row: usize) -> Value {
    let row_bytes = fixture["block_bytes"].as_u64().unwrap() * fixture["blocks_per_kv"].as_u64().unwrap_or(1);
    let index = row * row_bytes as usize + 7;
    with(fixture, &format!("/k_blocks/{index}"), json!(fixture["k_blocks"][index].as_u64().unwrap() ^ 255))
}

/// Eight rows whose codes are all the lowest, with scales 1 to 8. With a query of ones, each score is
/// the scale times `unit_score`.
fn uniform(mut fixture: Value, unit_score: f64) -> Value {
    let blocks = fixture["blocks_per_kv"].as_u64().unwrap_or(1) as usize;
    let codes = vec![0; fixture["block_bytes"].as_u64().unwrap() as usize - 2];
    let row = |scale: u8| [&f16::from(scale).to_le_bytes()[..], &codes].concat().repeat(blocks);
    fixture["head_dim"] = json!(128);
    fixture["q"] = json!(vec![1.0; 128]);
    fixture["k_blocks"] = (1..=8).flat_map(row).collect();
    fixture["expected_scores"] = (1..=8).map(|scale| f64::from(scale) * unit_score).collect();
    fixture
}

fn turbo3() -> Value {
    uniform(json!({"kernel": "turbo3", "n_kv": 8, "block_bytes": 14, "blocks_per_kv": 4}), 128.0 * -0.190685)
}

fn turbo4() -> Value {
    uniform(json!({"kernel": "turbo4", "n_kv": 8, "block_bytes": 18, "blocks_per_kv": 4}), 128.0 * -2.7321365)
}

fn turbo3_tcq() -> Value {
    uniform(json!({"kernel": "turbo3_tcq", "n_kv": 8, "block_bytes": 52, "blocks_per_kv": 1}), 128.0 * -0.25)
}

fn codebook() -> Value {
    json!({"codebook": (0..512).map(|index| f64::from(index) / 1024.0 - 0.25).collect::<Value>()})
}

/// A query of zeros but for its first value picks the mean of the rotated row.
fn polar() -> Value {
    let fixture = uniform(json!({"kernel": "polar", "n_rows": 8, "block_bytes": 82, "use_qjl": 0}), -2.754354807);
    with(&fixture, "/q", (0..128).map(|index| f64::from(index == 0)).collect())
}

/// Four query heads on two KV heads of four tokens. Every sign is +1, row `r` has norm `r + 1`, and
/// head `h`'s sketch is all `h + 1`.
fn qjl() -> Value {
    let row = |norm: u8| [&[255; 32][..], &bf16::from(norm).to_le_bytes()].concat();
    let score =
        |head: u32, token| f64::from((head + 1) * (head / 2 * 4 + token + 1)) * std::f64::consts::FRAC_PI_2.sqrt();
    json!({
        "kernel": "qjl", "head_dim": 128, "proj_dim": 256, "n_heads": 4, "n_kv_heads": 2, "n_tokens": 4,
        "block_bytes": 34,
        "q_sketch": (1..=4).flat_map(|value| [value; 256]).collect::<Value>(),
        "k_blocks": (1..=8).flat_map(row).collect::<Value>(),
        "expected_scores": (0..4).flat_map(|head| (0..4).map(move |token| score(head, token))).collect::<Value>(),
    })
}

fn every_kind() -> [Value; 5] {
    [turbo3(), turbo4(), turbo3_tcq(), qjl(), polar()]
}

fn third_party(name: &str) -> Value {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../shared/kv/fixtures/{name}.json"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn generated_rows_match_the_reference() {
    // 300 tokens of fp16 need several slots.
    for tokens in ["1", "300"] {
        let (passed, output) = example::run(kv_stream().args(["--tokens", tokens]));
        assert!(passed && output.contains("every result matches"), "{output}");
        assert!(output.contains("on host memory") && output.contains("tokens/s"), "{output}");
    }
}

#[test]
#[ignore = "needs the third-party fixtures in ../shared/kv/fixtures"]
fn third_party_fixtures_pass_until_a_row_is_corrupted() {
    let codebook = third_party("turbo3_tcq_codebook");
    for fixture in THIRD_PARTY.map(third_party) {
        assert_passes(&fixture, Some(&codebook));
        for row in 0..8 {
            assert_fails(&corrupted(&fixture, row), Some(&codebook), &format!("head 0, token {row}:"));
        }
    }
}

#[test]
fn made_up_fixtures_pass_until_a_row_is_corrupted() {
    for fixture in every_kind() {
        assert_passes(&fixture, Some(&codebook()));
        assert_fails(&corrupted(&fixture, 3), Some(&codebook()), "head 0, token 3:");
    }
    assert_fails(&corrupted(&qjl(), 5), None, "head 2, token 1:");
}

#[test]
fn the_tolerance_is_a_thousandth() {
    let off_by = |error: f64| with(&turbo3(), "/expected_scores/0", json!(128.0 * -0.190685 + error));
    assert_passes(&off_by(0.0009), None);
    assert_fails(&off_by(0.0011), None, "1 of 8");
    assert_fails(&off_by(-0.0011), None, "1 of 8");
}

#[test]
fn a_nan_score_fails() {
    assert_fails(&with(&turbo3(), "/k_blocks/1", json!(0x7e)), None, "got NaN");
}

#[test]
fn a_missing_or_mistyped_field_is_named() {
    for fixture in every_kind() {
        for field in fixture.as_object().unwrap().keys() {
            let mut without = fixture.clone();
            without.as_object_mut().unwrap().remove(field);
            assert_fails(&without, Some(&codebook()), &format!("`{field}` is missing"));
            assert_fails(&with(&fixture, &format!("/{field}"), json!("8")), None, &format!("`{field}` must be"));
        }
    }
}

#[test]
fn a_bad_value_is_named() {
    for (fixture, pointer, value, complaint) in [
        (turbo3(), "/kernel", json!("turbo5"), "`kernel` must be"),
        (turbo3(), "/head_dim", json!(64), "`head_dim` must be 128"),
        (turbo3(), "/block_bytes", json!(18), "`block_bytes` must be 14"),
        (turbo3(), "/blocks_per_kv", json!(1), "`blocks_per_kv` must be 4"),
        (turbo3(), "/n_kv", json!(0), "`n_kv` must be"),
        (turbo3(), "/n_kv", json!(-8), "`n_kv` must be"),
        (turbo3(), "/n_kv", json!(8.5), "`n_kv` must be"),
        (turbo3(), "/n_kv", json!(u64::MAX), "`n_kv` must be"),
        (turbo3(), "/n_kv", json!(7), "`k_blocks` must have 392 entries (56 bytes for each of `n_kv`), but has 448"),
        (turbo3(), "/k_blocks/9", json!(256), "`k_blocks[9]` must be"),
        (turbo3(), "/k_blocks/9", json!(-1), "`k_blocks[9]` must be"),
        (turbo3(), "/q", json!([1.0]), "`q` must have 128"),
        (turbo3(), "/q/3", json!(1e39), "`q[3]` must be"),
        (turbo3(), "/expected_scores", json!([]), "`expected_scores` must have 8"),
        (turbo3(), "/expected_scores/2", Value::Null, "`expected_scores[2]` must be"),
        (polar(), "/use_qjl", json!(2), "`use_qjl` must be"),
        (polar(), "/n_rows", json!(0), "`n_rows` must be"),
        (qjl(), "/proj_dim", json!(128), "`proj_dim` must be 256"),
        (qjl(), "/n_heads", json!(3), "`n_heads` must be a multiple of `n_kv_heads`"),
        (qjl(), "/n_heads", json!(2), "`q_sketch` must have 512"),
        (qjl(), "/n_heads", json!(1u64 << 62), "`n_heads` must be"),
        (qjl(), "/n_kv_heads", json!(0), "`n_kv_heads` must be"),
        (qjl(), "/n_tokens", json!(1u64 << 63), "`n_tokens` must be"),
    ] {
        assert_fails(&with(&fixture, pointer, value), None, complaint);
    }
}

#[test]
fn a_missing_or_bad_codebook_is_named() {
    assert_fails(&turbo3_tcq(), None, "--codebook FILE");
    assert_fails(&turbo3_tcq(), Some(&json!({})), "`codebook` is missing");
    assert_fails(&turbo3_tcq(), Some(&json!({"codebook": vec![0.5; 511]})), "`codebook` must have 512");
    assert_fails(&turbo3_tcq(), Some(&with(&codebook(), "/codebook/4", Value::Null)), "`codebook[4]` must be");
}

#[test]
fn a_file_that_holds_no_fixture_is_refused() {
    for (text, complaint) in [
        ("", "not JSON"),
        ("{\"kernel\":", "line 1"),
        ("[]", "JSON object"),
        ("{\"n_kv\": 8,\n\"q\": [1, NaN], \"kernel\": 0}", "`q`"),
    ] {
        let (passed, output) = run_text(text, None);
        assert!(!passed && output.contains(complaint), "{output}");
    }
    let (passed, output) = example::run(kv_stream().args(["--fixture", "absent.json"]));
    assert!(!passed && output.contains("absent.json: No such file"), "{output}");
}

#[test]
fn a_byte_order_mark_and_counts_written_as_floats_are_accepted() {
    let (passed, output) = run_text(&format!("\u{feff}{}", with(&turbo3(), "/n_kv", json!(8.0))), None);
    assert!(passed, "{output}");
}
