//! The weight-sync example, on generated weights and on files of every kind.

use std::{fs, path::Path, process::Output};

use serde_json::{Value, json};

/// A safetensors file of random BF16 vectors, whose data starts at an odd offset.
fn safetensors(tensors: &[(&str, usize)]) -> Vec<u8> {
    let mut header = json!({});
    let mut end = 0;
    for (name, len) in tensors {
        header[name] =
            json!({"dtype": "BF16", "shape": [len], "data_offsets": [end, end + 2 * len]});
        end += 2 * len;
    }

    let mut header = header.to_string().into_bytes();
    header.resize(header.len() | 1, b' ');

    let data = std::iter::repeat_with(|| fastrand::u8(..))
        .take(end)
        .collect();
    [(header.len() as u64).to_le_bytes().to_vec(), header, data].concat()
}

fn run(weights: &Path, transports: &str) -> Output {
    let mut command = crate::example("trainer_generator");
    command
        .args(["--steps", "2", "--json", "--weights"])
        .arg(weights)
        .env("ACTIX_RDMA_TRANSPORTS", transports);
    command.output().unwrap()
}

/// The last line of a run that succeeded, without its time, which varies.
fn summary(output: Output) -> Value {
    assert!(output.status.success(), "{output:?}");

    let stdout = str::from_utf8(&output.stdout).unwrap();
    let mut summary: Value = serde_json::from_str(stdout.lines().last().unwrap()).unwrap();

    let median_ms = summary.as_object_mut().unwrap().remove("median_ms");
    assert!(median_ms.unwrap().as_f64().unwrap() > 0.0);
    summary
}

/// The summary of a [`run`] that went well.
fn verified(tensors: usize, bytes: usize, transport: &str) -> Value {
    json!({
        "tensors": tensors,
        "bytes": bytes,
        "generators": 2,
        "steps": 2,
        "transport": transport,
        "verified": true,
    })
}

#[track_caller]
fn assert_refused(weights: &Path, cause: &str) {
    let output = run(weights, "");
    let text = String::from_utf8(output.stderr).unwrap();

    assert_eq!(output.status.code(), Some(1), "{text}");
    assert_eq!(text.lines().count(), 1, "{text}");
    assert!(output.stdout.is_empty(), "{text}");
    assert!(text.contains(cause), "{text}");
}

#[test]
fn with_no_weights_it_generates_them_and_says_so() {
    let mut command = crate::example("trainer_generator");
    let output = command
        .args(["--steps", "1", "--generators", "1", "--json"])
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("256.0 MB of generated weights"),
        "{output:?}"
    );
    assert_eq!(summary(output)["verified"], true);
}

#[test]
fn direct_mode_is_verified_too() {
    let mut command = crate::example("trainer_generator");
    let output = command
        .args(["--steps", "2", "--generators", "1", "--direct", "--json"])
        .output()
        .unwrap();
    assert_eq!(summary(output)["verified"], true);
}

#[test]
fn a_file_or_its_folder_is_verified_on_each_transport() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("my weights.safetensors");
    fs::write(
        &file,
        safetensors(&[("a", 700_001), ("b", 3), ("empty", 0)]),
    )
    .unwrap();
    fs::write(
        folder.path().join("._my weights.safetensors"),
        "left by macOS",
    )
    .unwrap();

    assert_eq!(summary(run(&file, "shm")), verified(3, 1_400_008, "shm"));
    assert_eq!(
        summary(run(folder.path(), "tcp")),
        verified(3, 1_400_008, "tcp")
    );
}

#[test]
fn a_sharded_index_is_read_however_it_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    let shards = [1, 2].map(|number| format!("model-0000{number}-of-00002.safetensors"));
    fs::write(
        folder.path().join(&shards[0]),
        safetensors(&[("a", 1000), ("b", 10)]),
    )
    .unwrap();
    assert_refused(folder.path(), "but no *.safetensors.index.json");

    let index = folder.path().join("model.safetensors.index.json");
    let weight_map = json!({"a": shards[0], "b": shards[0], "c": shards[1]});
    let text = format!("{:#}", json!({"metadata": {}, "weight_map": weight_map}));
    fs::write(&index, &text).unwrap();
    assert_refused(
        folder.path(),
        "00002-of-00002.safetensors\": there is no such file",
    );

    fs::write(folder.path().join(&shards[1]), safetensors(&[("other", 1)])).unwrap();
    assert_refused(folder.path(), "it lacks \"c\"");

    fs::write(folder.path().join(&shards[1]), safetensors(&[("c", 5)])).unwrap();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for bytes in [
        text.clone().into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        Vec::from(windows),
    ] {
        fs::write(&index, bytes).unwrap();
        assert_eq!(summary(run(folder.path(), "shm")), verified(3, 2030, "shm"));
    }

    fs::write(&index, &text[..40]).unwrap();
    assert_refused(&index, "truncated");

    let escaping = json!({"weight_map": {"a": "../model.safetensors"}});
    fs::write(&index, escaping.to_string()).unwrap();
    assert_refused(&index, "not a file inside its folder");
}

#[test]
fn a_bad_file_gets_one_line_that_names_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("model.safetensors");
    let good = safetensors(&[("a", 1000)]);
    assert_refused(&file, "no such file");
    assert_refused(folder.path(), "no *.safetensors file");

    let pointer =
        "version https://git-lfs.github.com/spec/v1\noid sha256:5af571cb\nsize 269060552\n";
    let cases: [(&[u8], _); 9] = [
        (pointer.as_bytes(), "Git LFS pointer"),
        (b"", "empty"),
        (&good[..5], "truncated"),
        (&good[..20], "truncated"),
        (&good[..good.len() - 1], "truncated"),
        (&[&good[..], b"\n"].concat(), "1 bytes more"),
        (
            b"PK\x03\x04 and the rest of a torch.save file",
            "zip archive",
        ),
        (b"\x04\0\0\0\0\0\0\0{\n\n]", "header is invalid"),
        (b"just some text", "not a safetensors file"),
    ];

    for (contents, cause) in cases {
        fs::write(&file, contents).unwrap();
        assert_refused(&file, cause);
    }
}
