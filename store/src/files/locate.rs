//! Finds the safetensors files that a path stands for.
//!
//! The path may be one file, the JSON index of a sharded checkpoint, or a folder that has exactly
//! one of either.

use std::{
    collections::{BTreeMap, HashSet},
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use serde::Deserialize;

use super::diagnose::{file_error, recognize_wrong_file, unreadable};
use crate::error::Result;

/// Each file, with the tensors that an index says it has.
type Shards = BTreeMap<PathBuf, Vec<String>>;

pub(super) fn shards(path: &Path) -> Result<Shards> {
    let file = if path.is_dir() {
        choose_in(path)?
    } else {
        path.to_owned()
    };

    let extension = file.extension().unwrap_or_default();
    if !extension.eq_ignore_ascii_case("json") {
        return Ok(Shards::from([(file, Vec::new())]));
    }

    // Find a missing shard before gigabytes of the others are read.
    let shards = read_index(&file)?;
    for file in shards.keys() {
        file.metadata().map_err(unreadable(file))?;
    }
    Ok(shards)
}

/// The folder's one checkpoint: an index, or a file that no index lists.
fn choose_in(folder: &Path) -> Result<PathBuf> {
    let Candidates {
        checkpoints,
        mut stale_indexes,
    } = Candidates::find(folder)?;

    let whole = checkpoints
        .iter()
        .find(|path| !is_one_of_several(&name_of(path)));
    if let Some(whole) = whole {
        let Some(other) = checkpoints.iter().find(|other| *other != whole) else {
            return Ok(whole.clone());
        };
        let reason = format!(
            "it has two different checkpoints, {:?} and {:?}; name the one to load, or remove \
             the other",
            name_of(whole),
            name_of(other)
        );
        return Err(file_error(folder, reason));
    }

    // Loading this fails with the name of a shard that is missing, which is the most useful error.
    if let Some(index) = stale_indexes.pop() {
        return Ok(index);
    }

    let reason = match checkpoints.first() {
        Some(shard) => format!(
            "it has the shard {:?} but no *.safetensors.index.json; download that",
            name_of(shard)
        ),
        None => "it has no *.safetensors file and no *.safetensors.index.json".to_owned(),
    };
    Err(file_error(folder, reason))
}

/// What a folder has that could be its checkpoint.
#[derive(Default)]
struct Candidates {
    /// The indexes, and then the files that no index lists. Links to one file count once.
    checkpoints: Vec<PathBuf>,
    /// Indexes whose shards are all gone. Saving one file over a sharded checkpoint may remove the
    /// shards, and leave their index.
    stale_indexes: Vec<PathBuf>,
}

impl Candidates {
    fn find(folder: &Path) -> Result<Self> {
        let mut found = Self::default();
        let mut seen = HashSet::new();

        for index in files_ending_in(folder, ".safetensors.index.json")? {
            let listed = read_index(&index)?;
            let shards: Vec<_> = listed.keys().filter_map(|file| FileId::of(file)).collect();

            if shards.is_empty() {
                found.stale_indexes.push(index);
            } else if let Some(id) = FileId::of(&index)
                && seen.insert(id)
            {
                found.checkpoints.push(index);
                seen.extend(shards);
            }
        }

        for file in files_ending_in(folder, ".safetensors")? {
            // A link to nothing is kept, so that the load can say what is wrong with it.
            let is_new = match FileId::of(&file) {
                Some(id) => seen.insert(id),
                None => true,
            };
            if is_new {
                found.checkpoints.push(file);
            }
        }
        Ok(found)
    }
}

/// The same for all links to one file.
#[derive(PartialEq, Eq, Hash)]
struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    /// `None` if there is no such file.
    fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        Some(Self {
            device: file.dev(),
            inode: file.ino(),
        })
    }
}

/// The folder's files whose names have this ending, sorted.
fn files_ending_in(folder: &Path, ending: &str) -> Result<Vec<PathBuf>> {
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

fn name_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// Whether it is a name like `model-00001-of-00004.safetensors`.
fn is_one_of_several(name: &str) -> bool {
    let Some((_, rest)) = name.rsplit_once("-of-") else {
        return false;
    };

    let total = rest.split('.').next().unwrap_or_default();
    total.parse::<u32>().is_ok_and(|total| total > 1)
}

/// The part of an index that matters here.
#[derive(Deserialize)]
struct Index {
    /// For each tensor, the file that has it.
    weight_map: BTreeMap<String, String>,
}

fn read_index(path: &Path) -> Result<Shards> {
    let Index { weight_map } = parse_index(path)?;
    if weight_map.is_empty() {
        return Err(file_error(path, "its weight_map is empty"));
    }

    let folder = path.with_file_name("");
    let mut shards = Shards::new();
    for (tensor, file) in weight_map {
        // An index that was written on Windows has backslashes.
        let relative = PathBuf::from(file.trim().replace('\\', "/"));
        if !names_a_file_inside(&relative) {
            let reason =
                format!("it puts {tensor:?} in {file:?}, which is not a file inside its folder");
            return Err(file_error(path, reason));
        }

        let listed = shards.entry(folder.join(relative)).or_default();
        listed.push(tensor);
    }
    Ok(shards)
}

fn parse_index(path: &Path) -> Result<Index> {
    let bytes = std::fs::read(path).map_err(unreadable(path))?;
    if let Some(reason) = recognize_wrong_file(&bytes) {
        return Err(file_error(path, reason));
    }

    let Some(text) = decode_text(&bytes) else {
        let reason = "it is not UTF-8 or UTF-16 text; save it as UTF-8";
        return Err(file_error(path, reason));
    };
    let json = text.trim_start_matches('\u{feff}');

    serde_json::from_str(json).map_err(|error| {
        let reason = if error.is_eof() {
            format!("it is truncated ({error}); download it again")
        } else {
            format!("it is not a safetensors index: {error}")
        };
        file_error(path, reason)
    })
}

/// Whether it leads to a file without leaving the folder that it starts from.
fn names_a_file_inside(relative: &Path) -> bool {
    let stays_inside = relative
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    stays_inside && relative.file_name().is_some()
}

/// Decodes UTF-8, or the UTF-16 in which Windows tools save text.
fn decode_text(bytes: &[u8]) -> Option<String> {
    // UTF-16 shows by its byte order mark, or by the zero half of a first character in ASCII.
    let to_unit = match bytes {
        [0xff, 0xfe, ..] | [_, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes.to_vec()).ok(),
    };

    let (pairs, _) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(to_unit).collect();
    String::from_utf16(&units).ok()
}
