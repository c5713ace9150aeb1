//! A program that the mesh takes for another build, though it has the same types.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

/// A copy of a program with another build id. It is removed when this is dropped.
pub struct OtherBuild(TempDir);

impl OtherBuild {
    pub fn of(program: &Path) -> io::Result<Self> {
        // An ELF note ends its header with its type, which is 3 for a build id, and its owner.
        const HEADER_END: &[u8] = b"\x03\0\0\0GNU\0";

        let mut bytes = fs::read(program)?;
        let header = bytes
            .windows(HEADER_END.len())
            .position(|window| window == HEADER_END)
            .ok_or_else(|| io::Error::other("the program has no build id"))?;
        bytes[header + HEADER_END.len()] ^= 1;

        let folder = program.parent().unwrap_or(Path::new("."));
        let copy = Self(tempfile::tempdir_in(folder)?);
        let draft = copy.0.path().join("draft");
        fs::write(&draft, bytes)?;

        // A file can't be run while it is open for writing, as ours may still be in a child that
        // another thread forked.
        let installed = Command::new("install")
            .arg(draft)
            .arg(copy.path())
            .status()?;
        if !installed.success() {
            return Err(io::Error::other("can't install the copy"));
        }
        Ok(copy)
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("program")
    }
}
