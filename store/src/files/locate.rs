//! Finds the safetensors files that a path stands for.

use std::{
    collections::BTreeMap,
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
    match file
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
    {
        true => read_index(&file),
        false => Ok([(file, Vec::new())].into()),
    }
}

fn choose_in(folder: &Path) -> Result<PathBuf> {
    let entries = folder
        .read_dir()
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .map_err(unreadable(folder))?;
    let mut names: Vec<_> = entries.iter().map(std::fs::DirEntry::file_name).collect();
    // macOS leaves a `._` twin beside each file that it copies.
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    let usual = ["model.safetensors", "model.safetensors.index.json"];
    if let Some(name) = usual
        .iter()
        .find(|usual| names.iter().any(|name| name == *usual))
    {
        return Ok(folder.join(name));
    }
    for ending in [".safetensors.index.json", ".safetensors"] {
        let found = names
            .iter()
            .filter(|name| name.to_string_lossy().to_lowercase().ends_with(ending));
        match found.collect::<Vec<_>>()[..] {
            [] => {}
            [one, ..] if ending == ".safetensors" && is_one_of_several(&one.to_string_lossy()) => {
                return Err(problem(
                    folder,
                    format!(
                        "it has the shard {one:?} but no *.safetensors.index.json; download that"
                    ),
                ));
            }
            [one] => return Ok(folder.join(one)),
            [one, other, ..] => {
                return Err(problem(
                    folder,
                    format!("it has both {one:?} and {other:?}; name the one to use"),
                ));
            }
        }
    }
    Err(problem(
        folder,
        "it has no *.safetensors file and no *.safetensors.index.json",
    ))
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
    // Find a missing shard before gigabytes of the others are read.
    for file in shards.keys() {
        file.metadata().map_err(unreadable(file))?;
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
