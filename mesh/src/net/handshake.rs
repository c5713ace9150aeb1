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

use std::{io, time::Duration};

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
pub(super) const VERSION: u16 = 2;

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

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub from: ProcId,
    /// The incarnation that is meant, or `None` for whichever proc listens.
    pub to: Option<u64>,
    pub purpose: Purpose,
    pub liveness: Duration,
}

/// The accepting proc's id and liveness limit, or why it refuses.
pub(super) type Answer = Result<(ProcId, Duration), Rejection>;

/// Why a handshake failed. Another try may cure an I/O error, but not a rejection.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DialError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Rejected(#[from] Rejection),
}

/// A stream whose handshake has succeeded, with what that told of the other end.
pub(crate) struct PeerStream {
    pub id: ProcId,
    /// The peer's liveness limit, which sets the pace of our heartbeats.
    pub liveness: Duration,
    pub stream: Stream,
}

/// What a proc brings to a handshake.
pub(crate) struct Credentials {
    pub id: ProcId,
    pub secret: Secret,
    pub liveness: Duration,
    pub tls: TlsPolicy,
}

impl Credentials {
    /// Connects to the incarnation `to` of a proc, or to whichever listens at `address`.
    pub async fn dial(
        &self,
        address: &SockAddr,
        to: Option<u64>,
        purpose: Purpose,
    ) -> Result<PeerStream, DialError> {
        let stream = Stream::connect(address).await?;
        let (mut stream, transcript) = self.open(stream, Side::Dialling).await?;

        let hello = Hello {
            from: self.id,
            to,
            purpose,
            liveness: self.liveness,
        };
        self.send(&mut stream, Side::Dialling, &transcript, &hello)
            .await?;

        let answer: Answer = self
            .receive(&mut stream, Side::Accepting, &transcript)
            .await?;
        let (id, liveness) = answer?;
        Ok(PeerStream {
            id,
            liveness,
            stream,
        })
    }

    /// Lets a holder of the secret in, if `admit` agrees.
    pub async fn accept(
        &self,
        stream: Stream,
        admit: impl FnOnce(ProcId, &Purpose) -> Result<(), Rejection>,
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
            Some(incarnation) if incarnation != self.id.incarnation() => Err(Rejection::Replaced),
            _ => admit(hello.from, &hello.purpose),
        };
        let answer: Answer = verdict.map(|()| (self.id, self.liveness));
        self.send(&mut stream, Side::Accepting, &transcript, &answer)
            .await?;
        answer?;

        let peer = PeerStream {
            id: hello.from,
            liveness: hello.liveness,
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
        Credentials {
            id,
            secret: Secret::new("open sesame"),
            liveness: Duration::from_secs(30),
            tls: TlsPolicy::Off,
        }
    }

    #[test]
    fn the_hello_is_pinned() {
        let Credentials { id, liveness, .. } = credentials();
        let hello = codec::encode(&Hello {
            from: id,
            to: Some(9),
            purpose: Purpose::Link,
            liveness,
        })
        .unwrap();
        let golden = b"\0\0\0\0\x7f\0\0\x01\x02\x01\x07\0\0\0\0\0\0\0\
            \x01\x09\0\0\0\0\0\0\0\x01\0\0\0\x1e\0\0\0\0\0\0\0\0\0\0\0";
        assert_eq!((VERSION, &*hello), (2, &golden[..]));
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
            let start = if well_begun { &b"actxmesh\x02\0\0"[..] } else { b"" };
            let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
            theirs.send(&[start, &garbage].concat()).unwrap();
            theirs.shutdown(std::net::Shutdown::Write).unwrap();

            let admitted = actix_mesh_runtime::block_on(async {
                let stream = Stream::new(ours).unwrap();
                credentials().accept(stream, |_, _| Ok(())).await.is_ok()
            })?;
            prop_assert!(!admitted);
        }
    }
}
