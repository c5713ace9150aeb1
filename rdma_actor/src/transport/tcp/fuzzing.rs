//! The owner's end of a transfer connection against any requests. `integration/fuzz` picks them; the test here takes
//! seeded ones.

use std::{
    os::{fd::OwnedFd, unix::net::UnixStream},
    sync::LazyLock,
};

use actix_mesh::plugin::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    loans::Loans,
    protocol::{Ask, RECEIPT, Verdict, decode_verdict, encode_verdict},
    server::serve,
};
use crate::{
    Region,
    table::{Access, Refusal, Table},
};

/// Long enough for pieces that bypass the connection's buffers.
const LEN: usize = 80_000;
/// Unexposed bytes lie around a read-only exposure and a writable one.
const STARTS: [usize; 2] = [64, 64 + LEN + 64];
const MEMORY: usize = STARTS[1] + LEN + 64;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; MEMORY];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
});

fn round_trip(input: &[u8]) {
    if let Some(bytes) = input.first_chunk()
        && let Ok(ask) = Ask::decode(bytes)
    {
        assert!(ask.encode() == *bytes && ask.offset.checked_add(ask.len).is_some());
    }
    if let Some(bytes) = input.first_chunk()
        && let Ok(verdict) = decode_verdict(*bytes)
    {
        assert_eq!(decode_verdict(encode_verdict(verdict)).unwrap(), verdict);
        assert!(verdict.is_err() || encode_verdict(verdict) == *bytes);
    }
}

/// What an owner must do, written plainly.
struct Model {
    keys: [u64; 2],
    memory: Vec<u8>,
    requests: Vec<u8>,
    answers: Vec<u8>,
}

impl Model {
    fn ask(&self, [flags, offset, len, odd]: [u8; 4]) -> Ask {
        let size = |byte: u8| {
            if byte < 224 {
                byte.into()
            } else {
                usize::from(byte - 223) * (LEN / 32)
            }
        };
        let which = usize::from(flags >> 1 & 1);
        let mut ask = Ask {
            write: flags & 1 == 1,
            // The receipt is sent ahead here, so only bytes that no later turn can write are lent.
            lend: flags & 3 == 0 && odd & 1 == 1,
            slot: which as u32,
            key: self.keys[which],
            offset: size(offset),
            len: size(len),
            demand: None,
        };
        match flags >> 2 {
            1 => ask.slot = odd.into(),
            2 => ask.key ^= 1 << (odd % 64),
            3 => ask.offset = isize::MAX as usize >> (odd % 64),
            4 => ask.demand = Some(odd.into()),
            _ => {}
        }
        ask
    }

    fn judge(&self, ask: &Ask) -> Verdict {
        match ask.slot as usize {
            slot if self.keys.get(slot) != Some(&ask.key) => Err(Refusal::Revoked),
            0 if ask.write => Err(Refusal::ReadOnly),
            _ if ask.offset + ask.len > LEN => Err(Refusal::OutOfRange),
            _ if ask.demand.is_some_and(|version| version != 0) => Err(Refusal::Stale),
            _ => Ok(0),
        }
    }

    fn turn(&mut self, asks: &[Ask]) {
        self.requests.extend((asks.len() as u16).to_le_bytes());
        self.requests.extend(asks.iter().flat_map(Ask::encode));
        for ask in asks.iter().filter(|ask| ask.write) {
            let bytes = &NOISE[self.requests.len() % LEN..][..ask.len];
            self.requests.extend_from_slice(bytes);
            if self.judge(ask).is_ok() {
                self.memory[STARTS[1] + ask.offset..][..ask.len].copy_from_slice(bytes);
            }
        }
        let verdicts: Vec<_> = asks.iter().map(|ask| self.judge(ask)).collect();
        self.answers
            .extend(verdicts.iter().copied().flat_map(encode_verdict));
        let reads = || {
            asks.iter()
                .zip(&verdicts)
                .filter(|(ask, verdict)| !ask.write && verdict.is_ok())
        };
        for (ask, _) in reads() {
            self.answers.extend_from_slice(
                &self.memory[STARTS[ask.slot as usize] + ask.offset..][..ask.len],
            );
        }
        if reads().any(|(ask, _)| ask.lend) {
            self.requests.extend(RECEIPT);
        }
        self.answers
            .extend(reads().flat_map(|_| encode_verdict(Ok(0))));
    }
}

/// Sends `requests` to an owner, and gives all that it answers, after the connection's id.
async fn converse(table: &Table, requests: &[u8]) -> Vec<u8> {
    let (ours, theirs) = UnixStream::pair().unwrap();
    [&ours, &theirs]
        .iter()
        .for_each(|socket| socket.set_nonblocking(true).unwrap());
    let ((mut from_owner, mut to_owner), mut answers) = (
        tokio::net::UnixStream::from_std(ours).unwrap().into_split(),
        Vec::new(),
    );
    // Either may fail: an owner hangs up on what it can't read.
    let ask = async {
        to_owner
            .write_all(requests)
            .await
            .and(to_owner.shutdown().await)
    };
    let loans = Loans::default();
    let _ = tokio::join!(
        serve(
            Socket::new(OwnedFd::from(theirs).into()).into(),
            1,
            table,
            &loans
        ),
        ask,
        async { from_owner.read_to_end(&mut answers).await }
    );
    answers.split_off(8)
}

/// Panics unless an owner answers well-formed turns as the model does, and raw bytes after them, which know no key,
/// change and reveal nothing.
pub fn transfers(input: &[u8]) {
    round_trip(input);
    let Some((count, rest)) = input.split_first() else {
        return;
    };
    let (steps, garbage) = rest.split_at((usize::from(count % 16) * 4).min(rest.len()));

    let (table, memory) = (Table::new().unwrap(), Region::from(NOISE.clone()));
    let expose = |which: usize| {
        table.insert(
            memory.slice(STARTS[which]..STARTS[which] + LEN).unwrap(),
            Access::unversioned(which == 1),
        )
    };
    let keys = [0, 1].map(|which| expose(which).unwrap().key);
    let mut model = Model {
        keys,
        memory: NOISE.clone(),
        requests: Vec::new(),
        answers: Vec::new(),
    };
    let asks: Vec<Ask> = steps
        .as_chunks()
        .0
        .iter()
        .map(|step| model.ask(*step))
        .collect();
    asks.chunks(usize::from(count / 16) + 1)
        .for_each(|turn| model.turn(turn));

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let answers = runtime.block_on(converse(&table, &[&model.requests, garbage].concat()));
    let (refusals, rest) = answers
        .strip_prefix(&model.answers[..])
        .expect("the answers are the model's")
        .as_chunks();
    assert!(
        rest.is_empty()
            && refusals
                .iter()
                .all(|bytes| *bytes == encode_verdict(Err(Refusal::Revoked)))
    );
    assert!(memory.to_vec().unwrap() == model.memory);
}

#[test]
fn seeded_requests_are_answered_as_the_model_says() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let len = random.usize(..150);
        transfers(
            &(0..len)
                .map(|_| {
                    if random.bool() {
                        random.u8(..20)
                    } else {
                        random.u8(..)
                    }
                })
                .collect::<Vec<_>>(),
        );
    }
}
