//! Hands a secret to a rank through a store that others can read.
//!
//! The receiver publishes an X25519 public key. The sender makes a key pair for this one message,
//! derives an AES-GCM key from the two, and publishes its own public key followed by the
//! ciphertext. That hides the secret from readers of the store. It doesn't prove who the sender is.

use parking_lot::Mutex;
use pyo3::prelude::*;
use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral},
    error::Unspecified,
    hkdf::{HKDF_SHA256, Salt},
    rand::SystemRandom,
};

use crate::error::exception;

const PUBLIC_KEY_LEN: usize = 32;

fn new_keys() -> Result<(EphemeralPrivateKey, Vec<u8>), Unspecified> {
    let private = EphemeralPrivateKey::generate(&X25519, &SystemRandom::new())?;
    let public = private.compute_public_key()?.as_ref().to_vec();
    Ok((private, public))
}

/// `both` is the sender's public key and the receiver's.
fn shared_key(
    ours: EphemeralPrivateKey,
    theirs: &[u8],
    both: [&[u8]; 2],
) -> Result<LessSafeKey, Unspecified> {
    agree_ephemeral(ours, &UnparsedPublicKey::new(&X25519, theirs), |shared| {
        let material = Salt::new(HKDF_SHA256, b"actix-mesh secret").extract(shared);
        let key = UnboundKey::from(material.expand(&both, &AES_256_GCM)?);
        Ok(LessSafeKey::new(key))
    })?
}

/// Each key seals one message, so a fixed nonce is safe.
fn only_nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}

fn failed(py: Python<'_>) -> impl Fn(Unspecified) -> PyErr {
    move |_| {
        let reason = "the ranks' keys don't match, so something else writes to torch's store; \
                      set ACTIX_MESH_SECRET";
        exception(py, "GroupError", reason)
    }
}

/// Encrypts a secret for the holder of a [`KeyPair`].
#[pyfunction]
fn seal(py: Python<'_>, secret: &str, receiver: &[u8]) -> PyResult<Vec<u8>> {
    let seal = || {
        let (private, public) = new_keys()?;
        let key = shared_key(private, receiver, [&public, receiver])?;

        let mut sealed = secret.as_bytes().to_vec();
        key.seal_in_place_append_tag(only_nonce(), Aad::empty(), &mut sealed)?;
        Ok([public, sealed].concat())
    };
    seal().map_err(failed(py))
}

/// The receiver's keys, which open one sealed secret.
#[pyclass(frozen, module = "actix_mesh._native")]
struct KeyPair {
    private: Mutex<Option<EphemeralPrivateKey>>,
    #[pyo3(get)]
    public: Vec<u8>,
}

#[pymethods]
impl KeyPair {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        let (private, public) = new_keys().map_err(failed(py))?;
        let private = Mutex::new(Some(private));
        Ok(Self { private, public })
    }

    fn open(&self, py: Python<'_>, sealed: &[u8]) -> PyResult<String> {
        let open = || {
            let private = self.private.lock().take().ok_or(Unspecified)?;
            let (sender, sealed) = sealed.split_at_checked(PUBLIC_KEY_LEN).ok_or(Unspecified)?;
            let key = shared_key(private, sender, [sender, &self.public])?;

            let mut bytes = sealed.to_vec();
            let secret = key.open_in_place(only_nonce(), Aad::empty(), &mut bytes)?;
            String::from_utf8(secret.to_vec()).map_err(|_| Unspecified)
        };
        open().map_err(failed(py))
    }
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<KeyPair>()?;
    module.add_function(wrap_pyfunction!(seal, module)?)
}
