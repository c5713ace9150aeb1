//! The mesh's secret, and proofs of holding it.

use std::{
    fmt,
    fs::{self, OpenOptions},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use hmac::{Hmac, KeyInit, Mac};
use rustix::{fs::Access, process::geteuid};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::{Error, settings};

/// The most that is read of a secret file.
const MAX_FILE: u64 = 4096;

/// Bytes from the system's secure generator.
pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

/// The key that every proc of a mesh holds. It never shows in logs.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Secret(Vec<u8>);

impl Secret {
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }

    /// A new secret. It is text, so that it can go into a file.
    pub fn random() -> io::Result<Self> {
        let digits = random::<32>()?.map(|byte| format!("{byte:02x}"));
        Ok(Self::new(&digits.concat()))
    }

    /// The secret that this user's procs on this machine share, made on first use.
    pub fn of_user() -> Result<Self, Error> {
        // TMPDIR comes last, since launchers may give it a different value in each rank.
        Self::in_first_of(&["/tmp".into(), "/dev/shm".into(), std::env::temp_dir()])
    }

    /// Uses the first of the folders that has the file, or can take it.
    fn in_first_of(folders: &[PathBuf]) -> Result<Self, Error> {
        let name = format!("actix-mesh-{}.secret", geteuid().as_raw());
        let can_have_it = |folder: &&PathBuf| {
            folder.join(&name).symlink_metadata().is_ok()
                || rustix::fs::access(*folder, Access::WRITE_OK).is_ok()
        };
        let folder = folders.iter().find(can_have_it).unwrap_or(&folders[0]);

        let path = folder.join(name);
        let action = format!("use the secret file {path:?} (remove it, or set ACTIX_MESH_SECRET)");
        Self::from_file(&path).map_err(Error::io(action))
    }

    /// Reads the file, which is made first if it is missing.
    fn from_file(path: &Path) -> io::Result<Self> {
        if fs::symlink_metadata(path).is_err() {
            Self::random()?.create_file(path)?;
        }

        // The folder is open to all, so somebody else may have put a link, a pipe or a file there.
        let file = OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(path)?;
        let metadata = file.metadata()?;
        let is_private = metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o077 == 0;
        if !metadata.is_file() || !is_private {
            return Err(io::Error::other(
                "it must be this user's own file, with mode 0600",
            ));
        }

        let mut text = String::new();
        file.take(MAX_FILE).read_to_string(&mut text)?;
        match settings::tidy(&text) {
            Some(text) => Ok(Self::new(text)),
            None => Err(io::Error::other("it is empty")),
        }
    }

    /// Stores this secret at `path`, unless another process is quicker.
    fn create_file(&self, path: &Path) -> io::Result<()> {
        let draft = path.with_extension(format!("{:x}", u64::from_le_bytes(random()?)));
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)?;

        // A link appears whole or not at all, so ranks that race here all read the winner's.
        let linked = file
            .write_all(&self.0)
            .and_then(|()| fs::hard_link(&draft, path));
        fs::remove_file(&draft)?;

        match linked {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            linked => linked,
        }
    }

    /// Each part goes in with its length, so that no bytes can move from one part to the next.
    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac =
            Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes keys of any length");
        for part in parts {
            mac.update(&(part.len() as u64).to_le_bytes());
            mac.update(part);
        }
        mac
    }

    pub fn sign(&self, parts: &[&[u8]]) -> [u8; 32] {
        self.mac(parts).finalize().into_bytes().into()
    }

    pub fn verify(&self, parts: &[&[u8]], proof: &[u8]) -> bool {
        self.mac(parts).verify_slice(proof).is_ok()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn racing_ranks_share_one_private_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("user.secret");
        let secrets = std::thread::scope(|scope| {
            [(); 8]
                .map(|()| scope.spawn(|| Secret::from_file(&path).unwrap().0))
                .map(|rank| rank.join().unwrap())
        });
        assert!(
            secrets
                .iter()
                .all(|secret| *secret == secrets[0] && secret.len() == 64)
        );
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);

        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        assert!(
            Secret::from_file(&path)
                .unwrap_err()
                .to_string()
                .contains("0600")
        );
    }
}
