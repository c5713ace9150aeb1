//! Each end proves that it holds the secret, without sending it.
//!
//! Both first send a preamble whose form no version may change: magic, version, a stance on TLS and a nonce. TLS
//! starts next, if either insists. Then the caller sends a [`Hello`] and is answered, each signed over both preambles and the TLS
//! session's keys, so that neither can be replayed or relayed into another session.

use std::{io, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use socket2::SockAddr;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Secret, Side, Stream, TlsPolicy, random};
use crate::{ProcId, Rejection, codec};

pub(super) const MAGIC: &[u8; 8] = b"actxmesh";
pub(super) const VERSION: u16 = 2;
pub(super) const PREAMBLE: usize = 8 + 2 + 1 + 32;
const PROOF: usize = 32;
const MAX_SIGNED: usize = 2048;

/// What a connection is for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Only to learn who listens.
    Identify,
    Link,
    /// A plugin's own stream.
    Service(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub from: ProcId,
    pub to: Option<u64>,
    pub purpose: Purpose,
    pub liveness: Duration,
}

pub(super) type Answer = Result<(ProcId, Duration), Rejection>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum DialError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Rejected(#[from] Rejection),
}

/// The other end of a finished handshake.
pub(crate) struct PeerStream {
    pub id: ProcId,
    pub liveness: Duration,
    pub stream: Stream,
}

pub(crate) struct Credentials {
    pub id: ProcId,
    pub secret: Secret,
    pub liveness: Duration,
    pub tls: TlsPolicy,
}

impl Side {
    pub(super) fn label(self) -> &'static [u8] {
        if self == Self::Dialling {
            b"dial"
        } else {
            b"accept"
        }
    }
}

impl Credentials {
    /// Connects to the run `to` of a proc, or to whichever listens at `address`.
    pub async fn dial(
        &self,
        address: &SockAddr,
        to: Option<u64>,
        purpose: Purpose,
    ) -> Result<PeerStream, DialError> {
        let (mut stream, transcript) = self
            .open(Stream::connect(address).await?, Side::Dialling)
            .await?;
        let hello = Hello {
            from: self.id,
            to,
            purpose,
            liveness: self.liveness,
        };
        self.send(&mut stream, Side::Dialling, &transcript, &hello)
            .await?;
        let (id, liveness) = self
            .receive::<Answer>(&mut stream, Side::Accepting, &transcript)
            .await??;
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
        let hello = match self
            .receive::<Hello>(&mut stream, Side::Dialling, &transcript)
            .await
        {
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
        let answer: Answer = verdict.clone().map(|()| (self.id, self.liveness));
        self.send(&mut stream, Side::Accepting, &transcript, &answer)
            .await?;
        verdict?;
        Ok((
            PeerStream {
                id: hello.from,
                liveness: hello.liveness,
                stream,
            },
            hello.purpose,
        ))
    }

    /// Swaps preambles and starts TLS. Returns what the signatures must cover.
    pub(super) async fn open(
        &self,
        mut stream: Stream,
        side: Side,
    ) -> Result<(Stream, Vec<u8>), DialError> {
        let stance = self.tls.stance(stream.socket())?;
        let ours = [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &[stance as u8],
            &random::<32>()?,
        ]
        .concat();
        stream.write_all(&ours).await?;
        let mut theirs = [0; PREAMBLE];
        stream.read_exact(&mut theirs[..MAGIC.len()]).await?;
        if !theirs.starts_with(MAGIC) {
            return Err(Rejection::NotAProc.into());
        }
        stream.read_exact(&mut theirs[MAGIC.len()..]).await?;
        let version = u16::from_le_bytes([theirs[8], theirs[9]]);
        if version != VERSION {
            return Err(Rejection::Version {
                ours: VERSION,
                theirs: version,
            }
            .into());
        }

        let mut transcript = if side == Side::Dialling {
            [&ours[..], &theirs]
        } else {
            [&theirs, &ours[..]]
        }
        .concat();
        if stance.agree(theirs[10])? {
            transcript.extend(stream.start_tls(side).await?);
        }
        Ok((stream, transcript))
    }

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
        stream
            .write_all(&[&length[..], &proof, &body].concat())
            .await?;
        stream.flush().await
    }

    pub(super) async fn receive<T: DeserializeOwned>(
        &self,
        stream: &mut Stream,
        from: Side,
        transcript: &[u8],
    ) -> Result<T, DialError> {
        let mut signed = vec![0; usize::from(stream.read_u16_le().await?).min(MAX_SIGNED)];
        stream.read_exact(&mut signed).await?;
        match signed.split_at_checked(PROOF) {
            Some((proof, body)) if self.secret.verify(&[from.label(), transcript, body], proof) => {
                Ok(codec::decode(body).map_err(|_| Rejection::NotAProc)?)
            }
            _ => Err(Rejection::WrongSecret.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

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
        let golden =
            b"\0\0\0\0\x7f\0\0\x01\x02\x01\x07\0\0\0\0\0\0\0\x01\x09\0\0\0\0\0\0\0\x01\0\0\0\x1e\0\0\0\0\0\0\0\0\0\0\0";
        assert_eq!((VERSION, &*hello), (2, &golden[..]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn garbage_never_gets_in(well_begun: bool, garbage in prop::collection::vec(any::<u8>(), 0..400)) {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
            let admitted = runtime.block_on(async {
                let (ours, theirs) = socket2::Socket::pair(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap();
                theirs.send(&[if well_begun { &b"actxmesh\x02\0\0"[..] } else { b"" }, &garbage].concat()).unwrap();
                theirs.shutdown(std::net::Shutdown::Write).unwrap();
                credentials().accept(Stream::new(ours).unwrap(), |_, _| Ok(())).await.is_ok()
            });
            prop_assert!(!admitted);
        }
    }
}
