//! Each end proves that it holds the secret, without sending it.
//!
//! 1. Both ends send a *preamble*, whose form no version may change: the magic, the version, a
//!    [stance](super::tls_policy) on TLS, and a nonce.
//! 2. TLS starts, if either end insists on it.
//! 3. The dialling end sends a signed [`Hello`], and gets a signed [`Answer`].
//!
//! Each signature also covers the *transcript*: both preambles and the TLS session's keys. So it
//! can't be replayed, or relayed into another session. The accepting end signs nothing until the
//! hello has proved the secret.

use std::{
    io,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use socket2::SockAddr;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    secret::{Secret, random},
    side::Side,
    stream::Stream,
    tls_policy::TlsPolicy,
};
use crate::{ProcId, Rejection, codec};

pub(super) const MAGIC: &[u8; 8] = b"actxmesh";
pub(super) const VERSION: u16 = 3;

// The layout of a preamble.
const VERSION_AT: usize = MAGIC.len();
const STANCE_AT: usize = VERSION_AT + size_of::<u16>();
const NONCE: usize = 32;
pub(super) const PREAMBLE: usize = STANCE_AT + 1 + NONCE;

/// The size of a signature.
const PROOF: usize = 32;
/// The most that is read of a signed message, which may be from anybody.
const MAX_SIGNED: usize = 2048;

/// What a connection is for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Only to learn who listens.
    Identify,
    /// To carry messages.
    Link,
    /// A plugin's own stream.
    Service(String),
}

/// How one proc stands with another. `node/peers.rs` explains it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Terms {
    /// How often their links have ended in a verdict.
    pub epoch: u32,
    /// The other's lowest generation that is not dead to this one.
    pub floor: u32,
}

/// The proc that a dial is meant for.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Callee {
    pub run: u64,
    /// The dialling proc's.
    pub terms: Terms,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub from: ProcId,
    /// `None` for whichever proc listens.
    pub to: Option<Callee>,
    pub purpose: Purpose,
    pub liveness: Duration,
}

/// What the accepting proc says of itself.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Welcome {
    pub id: ProcId,
    pub liveness: Duration,
    /// If the hello had an earlier epoch, both ends hang up.
    pub terms: Terms,
}

pub(super) type Answer = Result<Welcome, Rejection>;

/// Fails if a hello is from an epoch that has ended.
fn check_epoch(to: Option<Callee>, terms: Terms) -> Result<(), DialError> {
    match to {
        Some(callee) if callee.terms.epoch < terms.epoch => Err(DialError::Expelled(terms)),
        _ => Ok(()),
    }
}

/// Why a handshake failed. Another try may cure an I/O error, but not a rejection.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DialError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Rejected(#[from] Rejection),
    /// The accepting proc has declared the other dead, and has these terms now.
    #[error("{}", Rejection::Expelled)]
    Expelled(Terms),
}

/// A stream whose handshake has succeeded, with what that told of the other end.
pub(crate) struct PeerStream {
    pub id: ProcId,
    /// The peer's liveness limit, which sets the pace of our heartbeats.
    pub liveness: Duration,
    /// The accepting proc's.
    pub terms: Terms,
    pub stream: Stream,
}

/// What a proc brings to a handshake.
pub(crate) struct Credentials {
    first_id: ProcId,
    generation: AtomicU32,
    pub secret: Secret,
    pub liveness: Duration,
    pub tls: TlsPolicy,
}

impl Credentials {
    pub fn new(first_id: ProcId, secret: Secret, liveness: Duration, tls: TlsPolicy) -> Self {
        Self {
            first_id,
            generation: AtomicU32::new(0),
            secret,
            liveness,
            tls,
        }
    }

    /// The proc's latest incarnation.
    #[inline]
    pub fn id(&self) -> ProcId {
        self.first_id.at_least(self.generation.load(SeqCst))
    }

    /// Takes a new incarnation, unless the latest is of this generation or a later one.
    pub fn rise_to(&self, generation: u32) {
        if self.generation.fetch_max(generation, SeqCst) < generation {
            tracing::info!(id = %self.id(), "this proc was declared dead, and has a new id");
        }
    }

    /// Connects to the proc `to`, or to whichever listens at `address`.
    pub async fn dial(
        &self,
        address: &SockAddr,
        to: Option<Callee>,
        purpose: Purpose,
    ) -> Result<PeerStream, DialError> {
        let stream = Stream::connect(address).await?;
        let (mut stream, transcript) = self.open(stream, Side::Dialling).await?;

        let hello = Hello {
            from: self.id(),
            to,
            purpose,
            liveness: self.liveness,
        };
        self.send(&mut stream, Side::Dialling, &transcript, &hello)
            .await?;

        let answer: Answer = self
            .receive(&mut stream, Side::Accepting, &transcript)
            .await?;
        let welcome = answer?;
        check_epoch(to, welcome.terms)?;
        if to.is_some() {
            self.rise_to(welcome.terms.floor);
        }

        Ok(PeerStream {
            id: welcome.id,
            liveness: welcome.liveness,
            terms: welcome.terms,
            stream,
        })
    }

    /// Lets a holder of the secret in, if `admit` agrees. That is an [`Acceptor`]'s method.
    ///
    /// [`Acceptor`]: super::Acceptor
    pub async fn accept(
        &self,
        stream: Stream,
        admit: impl FnOnce(ProcId, Option<Terms>, &Purpose) -> Option<Result<Terms, Rejection>>,
    ) -> Result<(PeerStream, Purpose), DialError> {
        let (mut stream, transcript) = self.open(stream, Side::Accepting).await?;

        let hello: Hello = match self.receive(&mut stream, Side::Dialling, &transcript).await {
            Ok(hello) => hello,
            Err(error) => {
                // Nothing signed goes to a stranger, who could guess at the secret with it.
                stream.write_u16_le(0).await?;
                stream.flush().await?;
                return Err(error);
            }
        };

        let verdict = match hello.to {
            Some(callee) if callee.run != self.first_id.run => Err(Rejection::Replaced),
            to => admit(hello.from, to.map(|callee| callee.terms), &hello.purpose)
                .ok_or(io::Error::from(io::ErrorKind::ConnectionAborted))?,
        };
        let answer: Answer = verdict.map(|terms| Welcome {
            id: self.id(),
            liveness: self.liveness,
            terms,
        });
        self.send(&mut stream, Side::Accepting, &transcript, &answer)
            .await?;
        let terms = answer?.terms;
        check_epoch(hello.to, terms)?;

        // The answer tells the peer to rise to that generation.
        let peer = PeerStream {
            id: hello.from.at_least(terms.floor),
            liveness: hello.liveness,
            terms,
            stream,
        };
        Ok((peer, hello.purpose))
    }

    /// Swaps preambles and starts TLS. Returns the transcript too.
    pub(super) async fn open(
        &self,
        mut stream: Stream,
        side: Side,
    ) -> Result<(Stream, Vec<u8>), DialError> {
        let stance = self.tls.stance(stream.socket())?;
        let nonce = random::<NONCE>()?;
        let ours = [&MAGIC[..], &VERSION.to_le_bytes(), &[stance as u8], &nonce].concat();

        stream.write_all(&ours).await?;
        let theirs = read_preamble(&mut stream).await?;

        let mut transcript = match side {
            Side::Dialling => [&ours[..], &theirs].concat(),
            Side::Accepting => [&theirs, &ours[..]].concat(),
        };
        if stance.agree(theirs[STANCE_AT])? {
            transcript.extend(stream.start_tls(side).await?);
        }
        Ok((stream, transcript))
    }

    /// Sends a length, a signature and the value.
    async fn send(
        &self,
        stream: &mut Stream,
        side: Side,
        transcript: &[u8],
        value: &impl Serialize,
    ) -> io::Result<()> {
        let body = codec::encode(value).map_err(io::Error::other)?;
        let proof = self.secret.sign(&[side.label(), transcript, &body]);
        let length = ((PROOF + body.len()) as u16).to_le_bytes();

        let signed = [&length[..], &proof, &body].concat();
        stream.write_all(&signed).await?;
        stream.flush().await
    }

    /// Receives a value, which is decoded only once its signature has been checked.
    pub(super) async fn receive<T: DeserializeOwned>(
        &self,
        stream: &mut Stream,
        from: Side,
        transcript: &[u8],
    ) -> Result<T, DialError> {
        let length = usize::from(stream.read_u16_le().await?);
        let mut signed = vec![0; length.min(MAX_SIGNED)];
        stream.read_exact(&mut signed).await?;

        let Some((proof, body)) = signed.split_at_checked(PROOF) else {
            return Err(Rejection::WrongSecret.into());
        };
        if !self.secret.verify(&[from.label(), transcript, body], proof) {
            return Err(Rejection::WrongSecret.into());
        }

        codec::decode(body).map_err(|_| Rejection::NotAProc.into())
    }
}

/// Reads the peer's preamble, and checks its magic and its version.
async fn read_preamble(stream: &mut Stream) -> Result<[u8; PREAMBLE], DialError> {
    let mut preamble = [0; PREAMBLE];

    // The magic is read by itself, since another kind of server may send less than a preamble.
    stream.read_exact(&mut preamble[..VERSION_AT]).await?;
    if !preamble.starts_with(MAGIC) {
        return Err(Rejection::NotAProc.into());
    }

    stream.read_exact(&mut preamble[VERSION_AT..]).await?;
    let theirs = u16::from_le_bytes([preamble[VERSION_AT], preamble[VERSION_AT + 1]]);
    if theirs != VERSION {
        let ours = VERSION;
        return Err(Rejection::Version { ours, theirs }.into());
    }
    Ok(preamble)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use socket2::{Domain, Socket, Type};

    use super::*;

    fn credentials() -> Credentials {
        let id = "127.0.0.1:258#0000000000000007".parse().unwrap();
        let secret = Secret::new("open sesame");
        Credentials::new(id, secret, Duration::from_secs(30), TlsPolicy::Off)
    }

    #[test]
    fn the_hello_is_pinned() {
        let credentials = credentials();
        let hello = codec::encode(&Hello {
            from: credentials.id().at_least(5),
            to: Some(Callee {
                run: 9,
                terms: Terms { epoch: 4, floor: 6 },
            }),
            purpose: Purpose::Link,
            liveness: credentials.liveness,
        })
        .unwrap();
        let golden = b"\0\0\0\0\x7f\0\0\x01\x02\x01\x07\0\0\0\0\0\0\0\x05\0\0\0\
            \x01\x09\0\0\0\0\0\0\0\x04\0\0\0\x06\0\0\0\
            \x01\0\0\0\x1e\0\0\0\0\0\0\0\0\0\0\0";
        assert_eq!((VERSION, &*hello), (3, &golden[..]));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn garbage_never_gets_in(
            well_begun: bool,
            garbage in prop::collection::vec(any::<u8>(), 0..400),
        ) {
            let start = if well_begun { &b"actxmesh\x03\0\0"[..] } else { b"" };
            let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
            theirs.send(&[start, &garbage].concat()).unwrap();
            theirs.shutdown(std::net::Shutdown::Write).unwrap();

            let admitted = actix_mesh_runtime::block_on(async {
                let stream = Stream::new(ours).unwrap();
                credentials().accept(stream, |_, _, _| Some(Ok(Terms::default()))).await.is_ok()
            })?;
            prop_assert!(!admitted);
        }
    }
}
