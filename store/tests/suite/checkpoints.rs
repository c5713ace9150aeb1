//! Saving and loading safetensors files.

use std::fs;

use actix_mesh_integration::data::random;
use actix_tensor_store::{Checkpoint, Dtype, StateDict, Tensor};

use crate::{DTYPES, Home, assert_says, bytes, dict};

#[actix::test]
async fn what_is_saved_loads_here_and_in_the_reference_reader() {
    let home = Home::start().await;
    let folder = tempfile::tempdir().unwrap();
    let mut tensors: StateDict = (0..)
        .zip(DTYPES)
        .map(|(seed, dtype)| (dtype.to_string(), home.random(dtype, &[3, 4], seed)))
        .collect();
    let transposed = Tensor::strided(
        home.random(Dtype::F32, &[400_000], 1).region(),
        Dtype::F32,
        &[500, 800],
        &[1, 500],
    );
    let scalar = home.random(Dtype::F64, &[], 1);
    let empty = home.random(Dtype::F32, &[0, 2], 1);
    tensors.extend(dict([
        ("a \"scalar\" é", &scalar),
        ("empty", &empty),
        ("transposed", &transposed.unwrap()),
    ]));

    let mut checkpoint = Checkpoint::from(tensors);
    let path = folder.path().join("model.safetensors");
    checkpoint.metadata.insert("step".into(), "7".into());
    checkpoint.save(&path).unwrap();

    let loaded = Checkpoint::load(&home.rdma, &path).unwrap();
    let file = fs::read(&path).unwrap();
    let reference = safetensors::SafeTensors::deserialize(&file).unwrap();
    assert_eq!(
        (&loaded.metadata, loaded.tensors.len()),
        (&checkpoint.metadata, checkpoint.tensors.len())
    );

    for (name, tensor) in &checkpoint.tensors {
        let ours = &loaded.tensors[name];
        let theirs = reference.tensor(name).unwrap();
        assert_eq!(
            [
                (ours.dtype().to_string(), ours.shape()),
                (theirs.dtype().to_string(), theirs.shape())
            ],
            [(); 2].map(|()| (tensor.dtype().to_string(), tensor.shape()))
        );
        assert!(
            bytes(ours) == bytes(tensor) && theirs.data() == bytes(tensor),
            "{name}"
        );
    }
}

#[actix::test]
async fn a_save_that_fails_leaves_what_was_there() {
    let home = Home::start().await;
    let folder = tempfile::tempdir().unwrap();
    let tensor = home.random(Dtype::U8, &[4, 4], 1);
    let path = folder.path().join("model.safetensors");
    let save = |tensor: &Tensor, path| Checkpoint::from(dict([("w", tensor)])).save(path);
    save(&tensor, path.clone()).unwrap();
    let before = fs::read(&path).unwrap();
    fs::create_dir(folder.path().join("taken")).unwrap();

    assert_says(
        save(&tensor.slice(&[0..2, 0..4]).unwrap(), path.clone()),
        "\"w\": it is one shard",
    );
    assert_says(
        save(&tensor, folder.path().join("taken")),
        "can't be written",
    );
    assert_says(
        save(&tensor, folder.path().join("missing/model.safetensors")),
        "can't be written",
    );

    let mut wordy = Checkpoint::from(dict([("w", &tensor)]));
    wordy
        .metadata
        .insert("notes".into(), "x".repeat(100_000_000));
    assert_says(wordy.save(&path), "safetensors allows 100000000");

    assert_eq!(
        (
            fs::read(&path).unwrap(),
            folder.path().read_dir().unwrap().count()
        ),
        (before, 2)
    );
}

#[actix::test]
async fn a_folder_loads_only_if_it_has_one_checkpoint() {
    let home = Home::start().await;
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let save = |name: &str, seed| {
        let checkpoint = Checkpoint::from(dict([("w", &home.random(Dtype::U8, &[4], seed))]));
        checkpoint.save(path(name)).unwrap();
    };
    let load =
        || Checkpoint::load(&home.rdma, folder.path()).map(|loaded| bytes(&loaded.tensors["w"]));
    let single = "model.safetensors";
    let shard = "model-00001-of-00002.safetensors";
    let index = "model.safetensors.index.json";

    save(single, 1);
    std::os::unix::fs::symlink(path(single), path("latest.safetensors")).unwrap();
    assert_eq!(load().unwrap(), random(4, 1));
    fs::remove_file(path("latest.safetensors")).unwrap();

    save("step-2.safetensors", 2);
    assert_says(load(), "\"model.safetensors\" and \"step-2.safetensors\"");
    fs::rename(path("step-2.safetensors"), path(shard)).unwrap();
    assert_says(load(), &format!("{single:?} and {shard:?}"));

    fs::write(
        path(index),
        format!(r#"{{"weight_map": {{"w": "{shard}"}}}}"#),
    )
    .unwrap();
    assert_says(load(), &format!("{index:?} and {single:?}"));

    // An index with none of its files is no checkpoint.
    fs::rename(path(shard), path("away")).unwrap();
    assert_eq!(load().unwrap(), random(4, 1));
    fs::rename(path("away"), path(shard)).unwrap();
    fs::remove_file(path(single)).unwrap();
    assert_eq!(load().unwrap(), random(4, 2));
}
