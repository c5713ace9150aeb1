//! Errors that say what is wrong with a file, and what to do about it.

use std::{fmt::Display, io, path::Path};

use crate::error::Error;

const UTF8_BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// What people get in place of the file that they wanted: how it begins, and what to tell them.
const OTHER_FORMATS: [(&[u8], &str); 6] = [
    (
        b"version https://git-lfs",
        "it is a Git LFS pointer, not the file itself; run `git lfs pull`",
    ),
    (
        b"PK\x03\x04",
        "it is a zip archive, such as torch.save writes, not a safetensors file; convert it",
    ),
    (
        b"GGUF",
        "it is a GGUF file, not a safetensors file; convert it",
    ),
    (b"\x1f\x8b\x08", "it is compressed with gzip; unpack it"),
    (
        b"<!doctype",
        "it is a web page, not the file itself; download the raw file",
    ),
    (
        b"<html",
        "it is a web page, not the file itself; download the raw file",
    ),
];

pub(super) fn file_error(path: &Path, reason: impl Display) -> Error {
    // A file's own text can be in the reason, and must not break the line.
    Error::File {
        path: path.to_owned(),
        reason: reason.to_string().replace(char::is_control, " "),
    }
}

/// Explains an error from opening or reading `path`.
pub(super) fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| match error.kind() {
        io::ErrorKind::NotFound if path.is_symlink() => {
            file_error(path, "it is a link to nothing; download it again")
        }
        io::ErrorKind::NotFound => file_error(path, "there is no such file or folder"),
        _ => file_error(path, format!("it can't be read: {error}")),
    }
}

/// Says what a file that begins with `start` is, if it is empty or in another known format.
pub(super) fn recognize_wrong_file(start: &[u8]) -> Option<&'static str> {
    let start = start.strip_prefix(UTF8_BYTE_ORDER_MARK).unwrap_or(start);
    if start.is_empty() {
        return Some("it is empty; download it again");
    }

    for (magic, reason) in OTHER_FORMATS {
        if let Some(prefix) = start.get(..magic.len())
            && prefix.eq_ignore_ascii_case(magic)
        {
            return Some(reason);
        }
    }
    None
}
