//! TLS 1.3's records (RFC 8446, section 5) under AES-128-GCM, sealed and opened in place.
//!
//! A record is a header, and then the encryption of its content and of a byte that says what that
//! is, and then a tag. Its nonce comes from its number, so one that is changed, dropped, repeated
//! or moved fails to open.

use std::io;

use ring::aead::{AES_128_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rustls::{
    ConnectionTrafficSecrets, ExtractedSecrets, client::ClientConnectionData,
    kernel::KernelConnection, server::ServerConnectionData,
};

pub(super) const HEADER: usize = 5;
pub(super) const MAX_CONTENT: usize = 1 << 14;
const TAG: usize = 16;
pub(super) const FULL_RECORD: usize = HEADER + MAX_CONTENT + 1 + TAG;
/// A peer may pad its records up to this.
const MAX_RECORD: usize = HEADER + MAX_CONTENT + 256;

// Content types.
const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
/// The handshake message that changes the sender's key, and asks for no change in return.
const KEY_UPDATE: [u8; 5] = [24, 0, 0, 1, 0];
/// Half of what AES-GCM allows for one key. It is 128 GiB in full records.
const RECORDS_PER_KEY: u64 = 1 << 23;

fn broken(reason: impl Into<crate::BoxError>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}

/// The length of a record, header and all.
pub(super) fn length(header: &[u8; HEADER]) -> io::Result<usize> {
    let body = u16::from_be_bytes([header[3], header[4]]);
    let len = HEADER + usize::from(body);
    if len > MAX_RECORD {
        return Err(broken("a TLS record is too long"));
    }
    Ok(len)
}

/// The key for one direction.
struct TrafficKey {
    key: LessSafeKey,
    iv: [u8; NONCE_LEN],
    next_record: u64,
}

impl TrafficKey {
    fn new((next_record, secrets): (u64, ConnectionTrafficSecrets)) -> io::Result<Self> {
        let ConnectionTrafficSecrets::Aes128Gcm { key, iv } = secrets else {
            return Err(broken("TLS agreed on a cipher that was not offered"));
        };

        let key = UnboundKey::new(&AES_128_GCM, key.as_ref())
            .map_err(|_| broken("a TLS key is malformed"))?;
        Ok(Self {
            key: LessSafeKey::new(key),
            iv: iv.as_ref().try_into().map_err(broken)?,
            next_record,
        })
    }

    /// The IV, with the record's number XORed into its end.
    fn next_nonce(&mut self) -> Nonce {
        let number = self.next_record.to_be_bytes();
        let mut nonce = self.iv;
        for (byte, digit) in nonce[NONCE_LEN - number.len()..].iter_mut().zip(number) {
            *byte ^= digit;
        }

        self.next_record += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

/// rustls's state after the handshake, which derives the next keys.
pub(super) enum KeySchedule {
    Client(KernelConnection<ClientConnectionData>),
    Server(KernelConnection<ServerConnectionData>),
}

/// Seals and opens one session's records, and changes its keys when they are due.
pub(super) struct Records {
    schedule: KeySchedule,
    sending: TrafficKey,
    receiving: TrafficKey,
    /// It is a field so that tests can make keys change often.
    pub(super) records_per_key: u64,
}

impl Records {
    pub fn new(secrets: ExtractedSecrets, schedule: KeySchedule) -> io::Result<Self> {
        Ok(Self {
            schedule,
            sending: TrafficKey::new(secrets.tx)?,
            receiving: TrafficKey::new(secrets.rx)?,
            records_per_key: RECORDS_PER_KEY,
        })
    }

    /// Makes a record of the `len` bytes that follow the room for its header, and gives its length.
    pub fn seal(&mut self, record: &mut [u8], len: usize) -> io::Result<usize> {
        self.seal_as(APPLICATION_DATA, record, len)
    }

    fn seal_as(&mut self, content_type: u8, record: &mut [u8], len: usize) -> io::Result<usize> {
        let (header, rest) = record.split_at_mut(HEADER);
        let (inner, rest) = rest.split_at_mut(len + 1);

        // Every record claims to be application data of TLS 1.2. Its real type is encrypted.
        let [high, low] = ((inner.len() + TAG) as u16).to_be_bytes();
        header.copy_from_slice(&[APPLICATION_DATA, 3, 3, high, low]);
        inner[len] = content_type;

        let nonce = self.sending.next_nonce();
        let key = &self.sending.key;
        let tag = key
            .seal_in_place_separate_tag(nonce, Aad::from(&*header), inner)
            .map_err(|_| broken("can't encrypt"))?;
        rest[..TAG].copy_from_slice(tag.as_ref());

        Ok(HEADER + inner.len() + TAG)
    }

    /// Once the sending key is worn, writes the record that says so and takes the next. Gives that
    /// record's length, or 0.
    pub fn update_key_if_due(&mut self, record: &mut [u8]) -> io::Result<usize> {
        if self.sending.next_record < self.records_per_key {
            return Ok(0);
        }

        record[HEADER..][..KEY_UPDATE.len()].copy_from_slice(&KEY_UPDATE);
        let len = self.seal_as(HANDSHAKE, record, KEY_UPDATE.len())?;

        let next = match &mut self.schedule {
            KeySchedule::Client(schedule) => schedule.update_tx_secret(),
            KeySchedule::Server(schedule) => schedule.update_tx_secret(),
        };
        self.sending = TrafficKey::new(next.map_err(broken)?)?;
        Ok(len)
    }

    /// Opens one whole record. Gives the length of the data that now follows its header, which may
    /// be 0.
    pub fn open(&mut self, record: &mut [u8]) -> io::Result<usize> {
        let (header, body) = record.split_at_mut(HEADER);
        let nonce = self.receiving.next_nonce();
        let key = &self.receiving.key;
        let inner = key
            .open_in_place(nonce, Aad::from(&*header), body)
            .map_err(|_| broken("a TLS record was changed on its way"))?;

        // The type follows the content. Zeros after the type are padding.
        let type_at = inner.iter().rposition(|byte| *byte != 0);
        let type_and_content = type_at.map(|at| (inner[at], &inner[..at]));

        match type_and_content {
            Some((APPLICATION_DATA, content)) => Ok(content.len()),
            Some((HANDSHAKE, content)) if content == KEY_UPDATE => {
                let next = match &mut self.schedule {
                    KeySchedule::Client(schedule) => schedule.update_rx_secret(),
                    KeySchedule::Server(schedule) => schedule.update_rx_secret(),
                };
                self.receiving = TrafficKey::new(next.map_err(broken)?)?;
                Ok(0)
            }
            _ => Err(broken("a TLS record is of a kind that procs never send")),
        }
    }
}
