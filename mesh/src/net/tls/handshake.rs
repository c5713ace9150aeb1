//! Drives rustls through the handshake, and takes the session's keys from it.

use std::io;

use rustls::{
    ConnectionTrafficSecrets, ExtractedSecrets,
    client::UnbufferedClientConnection,
    server::UnbufferedServerConnection,
    unbuffered::{ConnectionState, UnbufferedStatus},
};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{
    config,
    records::{self, FULL_RECORD, HEADER, KeySchedule, Records},
};
use crate::net::side::Side;

/// A stranger can make a proc hold no more than this. Our own handshakes take under 1 KiB.
const MAX_INCOMING: usize = 2 * FULL_RECORD;

/// A value that only the two ends of one session have.
pub(in crate::net) type ChannelBinding = [u8; 32];

/// What rustls needs next.
enum Next {
    /// To be called again.
    Step,
    Send,
    Receive,
    Done,
}

/// The result of one call to rustls.
struct Progress {
    /// How many incoming bytes it is done with.
    used: usize,
    next: Next,
}

pub(super) async fn run(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    side: Side,
) -> io::Result<(Records, ChannelBinding)> {
    let (secrets, schedule) = match side {
        Side::Dialling => run_as_client(stream).await?,
        Side::Accepting => run_as_server(stream).await?,
    };

    let binding = binding(&secrets, side)?;
    Ok((Records::new(secrets, schedule)?, binding))
}

async fn run_as_client(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<(ExtractedSecrets, KeySchedule)> {
    let (config, name) = config::client()?;
    let mut client = UnbufferedClientConnection::new(config, name).map_err(io::Error::other)?;

    drive(stream, |incoming, outgoing| {
        act_on(client.process_tls_records(incoming), outgoing)
    })
    .await?;

    let (secrets, schedule) = client
        .dangerous_into_kernel_connection()
        .map_err(io::Error::other)?;
    Ok((secrets, KeySchedule::Client(schedule)))
}

async fn run_as_server(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<(ExtractedSecrets, KeySchedule)> {
    let mut server =
        UnbufferedServerConnection::new(config::server()?).map_err(io::Error::other)?;

    drive(stream, |incoming, outgoing| {
        act_on(server.process_tls_records(incoming), outgoing)
    })
    .await?;

    let (secrets, schedule) = server
        .dangerous_into_kernel_connection()
        .map_err(io::Error::other)?;
    Ok((secrets, KeySchedule::Server(schedule)))
}

/// Calls `step`, and does the I/O that it asks for, until the handshake is over.
async fn drive(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    mut step: impl FnMut(&mut [u8], &mut Vec<u8>) -> io::Result<Progress>,
) -> io::Result<()> {
    let mut incoming = Vec::new();
    let mut outgoing = Vec::new();

    loop {
        let progress = step(&mut incoming, &mut outgoing)?;
        incoming.drain(..progress.used);

        match progress.next {
            Next::Step => {}
            Next::Send => stream.write_all(&std::mem::take(&mut outgoing)).await?,
            Next::Receive => read_record(stream, &mut incoming).await?,
            Next::Done => return Ok(()),
        }
    }
}

/// Reads exactly one record, so that nothing that follows the handshake is taken from the stream.
async fn read_record(
    stream: &mut (impl AsyncRead + Unpin),
    incoming: &mut Vec<u8>,
) -> io::Result<()> {
    let mut header = [0; HEADER];
    stream.read_exact(&mut header).await?;

    let start = incoming.len();
    let end = start + records::length(&header)?;
    if end > MAX_INCOMING {
        return Err(io::Error::other("a TLS handshake is too long"));
    }

    incoming.extend(header);
    incoming.resize(end, 0);
    stream.read_exact(&mut incoming[start + HEADER..]).await?;
    Ok(())
}

/// Handles the state that rustls is in. What it wants sent is added to `outgoing`.
fn act_on<Data>(
    status: UnbufferedStatus<'_, '_, Data>,
    outgoing: &mut Vec<u8>,
) -> io::Result<Progress> {
    let next = match status.state.map_err(io::Error::other)? {
        ConnectionState::EncodeTlsData(mut data) => {
            let start = outgoing.len();
            outgoing.resize(start + FULL_RECORD, 0);
            let len = data
                .encode(&mut outgoing[start..])
                .map_err(io::Error::other)?;
            outgoing.truncate(start + len);
            Next::Step
        }
        ConnectionState::TransmitTlsData(data) => {
            data.done();
            Next::Send
        }
        ConnectionState::BlockedHandshake => Next::Receive,
        ConnectionState::WriteTraffic(_) => Next::Done,
        _ => return Err(io::Error::other("the TLS handshake was broken off")),
    };

    Ok(Progress {
        used: status.discard,
        next,
    })
}

/// The keys come from the whole handshake and both key shares, so no other session has them.
fn binding(secrets: &ExtractedSecrets, side: Side) -> io::Result<ChannelBinding> {
    let client_first = match side {
        Side::Dialling => [&secrets.tx, &secrets.rx],
        Side::Accepting => [&secrets.rx, &secrets.tx],
    };

    let mut digest = Sha256::new_with_prefix("actix-mesh channel binding");
    for (_, secrets) in client_first {
        let ConnectionTrafficSecrets::Aes128Gcm { key, iv } = secrets else {
            return Err(io::Error::other(
                "TLS agreed on a cipher that was not offered",
            ));
        };
        digest.update(key);
        digest.update(iv);
    }
    Ok(digest.finalize().into())
}
