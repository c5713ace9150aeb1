//! The owner's end of a transfer connection against any requests.
//!
//! An input is turned into well-formed exchanges, followed by raw bytes. A real server gets them
//! all, and its answers and memory are compared with those of a plain [`Model`]. `integration/fuzz`
//! picks the inputs, and the test here takes seeded ones.

use std::{
    os::{fd::OwnedFd, unix::net::UnixStream},
    sync::LazyLock,
};

use actix_mesh::plugin::Socket;
use actix_mesh_runtime::block_on;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    loans::Loans,
    protocol::{RECEIPT, Request, Status, decode_status, encode_status},
    served::Served,
    server::serve,
};
use crate::{
    Region,
    table::{Access, Refusal, Table},
};

/// The slots of the two exposures.
const READ_ONLY: usize = 0;
const WRITABLE: usize = 1;
/// The length of each. It allows pieces that bypass the connection's buffers.
const LEN: usize = 80_000;
/// This many unexposed bytes lie before, between and after them.
const MARGIN: usize = 64;
const STARTS: [usize; 2] = [MARGIN, MARGIN + LEN + MARGIN];
const MEMORY_LEN: usize = STARTS[WRITABLE] + LEN + MARGIN;

/// The bytes of input that make one request.
const SEED_LEN: usize = 4;

/// What the memory holds at first, and where the bytes of writes come from.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; MEMORY_LEN];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
});

/// Panics unless an owner answers well-formed exchanges as the model does, and raw bytes after
/// them, which know no key, change and reveal nothing.
pub fn transfers(input: &[u8]) {
    check_round_trips(input);

    // The first byte says how many requests there are, and how many make an exchange.
    let Some((&counts, rest)) = input.split_first() else {
        return;
    };
    let request_count = usize::from(counts % 16);
    let per_exchange = usize::from(counts / 16) + 1;
    let (seeds, garbage) = rest.split_at((request_count * SEED_LEN).min(rest.len()));

    let table = Table::new().unwrap();
    let memory = Region::from(NOISE.clone());
    let keys = [READ_ONLY, WRITABLE].map(|slot| {
        let region = memory.slice(STARTS[slot]..STARTS[slot] + LEN).unwrap();
        let access = Access::unversioned(slot == WRITABLE);
        table.insert(region, access).unwrap().key
    });

    let mut model = Model::new(keys);
    let (seeds, _) = seeds.as_chunks();
    let requests: Vec<_> = seeds.iter().map(|&seed| model.request(seed)).collect();
    for exchange in requests.chunks(per_exchange) {
        model.exchange(exchange);
    }

    let sent = [&model.sent, garbage].concat();
    let answers = block_on(converse(&table, &sent)).unwrap();
    let answers_to_garbage = answers
        .strip_prefix(&model.answers[..])
        .expect("the answers are the model's");

    let (statuses, leftover) = answers_to_garbage.as_chunks();
    let revoked = encode_status(Err(Refusal::Revoked));
    assert!(leftover.is_empty());
    assert!(statuses.iter().all(|status| *status == revoked));
    assert!(memory.to_vec().unwrap() == model.memory);
}

/// Whatever decodes as a request or a status must encode as it came.
fn check_round_trips(input: &[u8]) {
    if let Some(bytes) = input.first_chunk()
        && let Ok(request) = Request::decode(bytes)
    {
        assert_eq!(request.encode(), *bytes);
        assert!(request.offset.checked_add(request.len).is_some());
    }

    if let Some(bytes) = input.first_chunk()
        && let Ok(status) = decode_status(*bytes)
    {
        assert_eq!(decode_status(encode_status(status)).unwrap(), status);
        // The bytes after a refusal's code are ignored.
        assert!(status.is_err() || encode_status(status) == *bytes);
    }
}

/// What an owner must do, written plainly.
struct Model {
    keys: [u64; 2],
    memory: Vec<u8>,
    /// All that the peer sends.
    sent: Vec<u8>,
    /// All that the owner must send back.
    answers: Vec<u8>,
}

impl Model {
    fn new(keys: [u64; 2]) -> Self {
        Self {
            keys,
            memory: NOISE.clone(),
            sent: Vec::new(),
            answers: Vec::new(),
        }
    }

    /// Makes a well-formed request, which the owner may or may not accept.
    fn request(&self, [flags, offset, len, extra]: [u8; SEED_LEN]) -> Request {
        let write = flags & 1 == 1;
        let slot = usize::from(flags >> 1 & 1);
        let mut request = Request {
            write,
            // The receipt is sent ahead here, so only bytes that no later write can change are
            // lent.
            lend: !write && slot == READ_ONLY && extra & 1 == 1,
            slot: slot as u32,
            key: self.keys[slot],
            offset: size_from(offset),
            len: size_from(len),
            demand: None,
        };

        // Some requests get one odd field.
        match flags >> 2 {
            1 => request.slot = extra.into(),
            2 => request.key ^= 1 << (extra % 64),
            3 => request.offset = isize::MAX as usize >> (extra % 64),
            4 => request.demand = Some(extra.into()),
            _ => {}
        }
        request
    }

    fn status(&self, request: &Request) -> Status {
        let slot = request.slot as usize;

        if self.keys.get(slot) != Some(&request.key) {
            Err(Refusal::Revoked)
        } else if request.write && slot == READ_ONLY {
            Err(Refusal::ReadOnly)
        } else if request.offset + request.len > LEN {
            Err(Refusal::OutOfRange)
        } else if request.demand.is_some_and(|version| version != 0) {
            Err(Refusal::Stale)
        } else {
            Ok(0)
        }
    }

    /// Adds both sides of one exchange.
    fn exchange(&mut self, requests: &[Request]) {
        self.sent.extend((requests.len() as u16).to_le_bytes());
        self.sent.extend(requests.iter().flat_map(Request::encode));

        for write in requests.iter().filter(|request| request.write) {
            let bytes = &NOISE[self.sent.len() % LEN..][..write.len];
            self.sent.extend_from_slice(bytes);

            if self.status(write).is_ok() {
                let start = STARTS[WRITABLE] + write.offset;
                self.memory[start..][..write.len].copy_from_slice(bytes);
            }
        }

        let mut reads = Vec::new();
        for request in requests {
            let status = self.status(request);
            self.answers.extend(encode_status(status));
            if status.is_ok() && !request.write {
                reads.push(request);
            }
        }

        for read in &reads {
            let start = STARTS[read.slot as usize] + read.offset;
            let bytes = &self.memory[start..][..read.len];
            self.answers.extend_from_slice(bytes);
        }
        if reads.iter().any(|read| read.lend) {
            self.sent.extend(RECEIPT);
        }
        for _ in &reads {
            self.answers.extend(encode_status(Ok(0)));
        }
    }
}

/// An offset or a length. Most are small, and the top 32 values go up to [`LEN`] in even steps.
fn size_from(byte: u8) -> usize {
    if byte < 224 {
        byte.into()
    } else {
        usize::from(byte - 223) * (LEN / 32)
    }
}

/// Sends `bytes` to an owner, and gives all that it answers after the connection's id.
async fn converse(table: &Table, bytes: &[u8]) -> Vec<u8> {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    theirs.set_nonblocking(true).unwrap();

    let loans = Loans::default();
    let owners_socket = Socket::new(OwnedFd::from(theirs).into());
    let served = Served::default();
    let owner = serve(owners_socket.into(), 1, table, &loans, &served);

    let ours = tokio::net::UnixStream::from_std(ours).unwrap();
    let (mut from_owner, mut to_owner) = ours.into_split();
    let send = async {
        // Either may fail: an owner hangs up on what it can't read.
        let _ = to_owner.write_all(bytes).await;
        let _ = to_owner.shutdown().await;
    };

    let mut answers = Vec::new();
    let _ = tokio::join!(owner, send, from_owner.read_to_end(&mut answers));
    answers.split_off(size_of::<u64>())
}

#[test]
fn seeded_requests_are_answered_as_the_model_says() {
    let mut random = fastrand::Rng::with_seed(1);

    for _ in 0..500 {
        let mut input = vec![0; random.usize(..150)];
        for byte in &mut input {
            // Low values are those that give a request an odd field.
            *byte = if random.bool() {
                random.u8(..20)
            } else {
                random.u8(..)
            };
        }
        transfers(&input);
    }
}
