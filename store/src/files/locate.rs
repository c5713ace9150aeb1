//! Finds the safetensors files that a path stands for.

use std::{
    collections::{BTreeMap, HashSet},
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use serde::Deserialize;

use super::{impostor, problem, unreadable};
use crate::error::Result;

/// Each file, with the tensors that an index says it has.
type Shards = BTreeMap<PathBuf, Vec<String>>;

pub(super) fn shards(path: &Path) -> Result<Shards> {
    let file = if path.is_dir() {
        choose_in(path)?
    } else {
        path.to_owned()
    };
    if !file
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
    {
        return Ok([(file, Vec::new())].into());
    }

    let shards = read_index(&file)?;
    // Find a missing shard before gigabytes of the others are read.
    for file in shards.keys() {
        file.metadata().map_err(unreadable(file))?;
    }
    Ok(shards)
}

/// The folder's one checkpoint: an index, or a file that no index lists.
fn choose_in(folder: &Path) -> Result<PathBuf> {
    let mut checkpoints = Vec::new();
    let mut leftovers = Vec::new();
    let mut taken = HashSet::new();
    for index in named(folder, ".safetensors.index.json")? {
        let files: Vec<_> = read_index(&index)?
            .keys()
            .filter_map(|file| identity(file))
            .collect();
        if files.is_empty() {
            // Saving one file over a sharded checkpoint may remove the shards, and leave their index.
            leftovers.push(index);
        } else if identity(&index).is_some_and(|index| taken.insert(index)) {
            checkpoints.push(index);
            taken.extend(files);
        }
    }
    for file in named(folder, ".safetensors")? {
        if identity(&file).is_none_or(|file| taken.insert(file)) {
            checkpoints.push(file);
        }
    }

    let name = |path: &Path| {
        path.file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let is_shard = |path: &&PathBuf| is_one_of_several(&name(path));
    let whole = checkpoints.iter().find(|path| !is_shard(path));
    let reason = match (whole, &checkpoints[..]) {
        (Some(only), [_]) => return Ok(only.clone()),
        (Some(one), _) => {
            let other = checkpoints
                .iter()
                .find(|other| *other != one)
                .unwrap_or(one);
            format!(
                "it has two different checkpoints, {:?} and {:?}; name the one to load, or remove the other",
                name(one),
                name(other)
            )
        }
        (None, _) if let Some(index) = leftovers.pop() => return Ok(index),
        (None, [shard, ..]) => format!(
            "it has the shard {:?} but no *.safetensors.index.json; download that",
            name(shard)
        ),
        (None, []) => "it has no *.safetensors file and no *.safetensors.index.json".to_owned(),
    };
    Err(problem(folder, reason))
}

/// The folder's files whose names have this ending, sorted.
fn named(folder: &Path, ending: &str) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in folder.read_dir().map_err(unreadable(folder))? {
        let entry = entry.map_err(unreadable(folder))?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        // macOS leaves a `._` twin beside each file that it copies.
        if name.ends_with(ending) && !name.starts_with('.') {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

/// The same for all links to one file. `None` if there is no such file.
fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|file| (file.dev(), file.ino()))
}

/// As in `model-00001-of-00004.safetensors`.
fn is_one_of_several(name: &str) -> bool {
    let total = name
        .rsplit_once("-of-")
        .and_then(|(_, rest)| rest.split('.').next()?.parse::<u32>().ok());
    total.is_some_and(|total| total > 1)
}

fn read_index(path: &Path) -> Result<Shards> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let bytes = std::fs::read(path).map_err(unreadable(path))?;
    if let Some(reason) = impostor(&bytes) {
        return Err(problem(path, reason));
    }
    let text = decode(&bytes)
        .ok_or_else(|| problem(path, "it is not UTF-8 or UTF-16 text; save it as UTF-8"))?;
    let index: Index =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
            match error.is_eof() {
                true => problem(
                    path,
                    format!("it is truncated ({error}); download it again"),
                ),
                false => problem(path, format!("it is not a safetensors index: {error}")),
            }
        })?;
    let mut shards = Shards::new();
    for (tensor, file) in index.weight_map {
        let relative = PathBuf::from(file.trim().replace('\\', "/"));
        let stays_inside = relative
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if !stays_inside || relative.file_name().is_none() {
            return Err(problem(
                path,
                format!("it puts {tensor:?} in {file:?}, which is not a file inside its folder"),
            ));
        }
        shards
            .entry(path.with_file_name("").join(relative))
            .or_default()
            .push(tensor);
    }
    if shards.is_empty() {
        Err(problem(path, "its weight_map is empty"))
    } else {
        Ok(shards)
    }
}

/// Windows tools save text as UTF-16.
fn decode(bytes: &[u8]) -> Option<String> {
    let unit = match bytes {
        [0xff, 0xfe, ..] | [_, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes.to_vec()).ok(),
    };
    char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit))
        .collect::<Result<_, _>>()
        .ok()
}
