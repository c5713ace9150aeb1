//! The plugin API, as a plugin in another crate uses it.

use std::{
    io::{self, Read, Write},
    sync::Arc,
    time::Duration,
};

use actix_mesh::{
    BoxError, Error, Plugin, Proc, ProcBuilder, ProcId, Rejection,
    plugin::{
        Connection, ProcExt, Reach, SharedThread, Socket, Stream, Tls, parse_duration, parse_size,
        parse_switch, setting, socket2,
    },
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::{mpsc, oneshot},
};

use crate::probe::*;

const ECHO: &str = "echo-1";

/// Reads a stream to its end, and sends it all back.
struct Echo;

impl Plugin for Echo {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        let tasks = proc.shared_thread()?.handle()?.clone();
        proc.serve_streams(ECHO, move |_, connection| {
            tasks.spawn(echo(connection));
        });
        Ok(())
    }
}

async fn echo(connection: Connection) -> io::Result<()> {
    let mut stream = connection.into_stream()?;
    let mut bytes = Vec::new();

    stream.read_to_end(&mut bytes).await?;
    stream.write_all(&bytes).await?;
    stream.shutdown().await
}

async fn round_trip(mut stream: Stream, sent: &[u8]) -> Vec<u8> {
    stream.write_all(sent).await.unwrap();
    stream.shutdown().await.unwrap();

    let mut received = Vec::new();
    stream.read_to_end(&mut received).await.unwrap();
    received
}

/// The two ends of one connection between new procs.
async fn connected(described: ProcBuilder, reach: Reach) -> (Connection, Connection) {
    let client = described.clone().start().await.unwrap();
    let server = described.start().await.unwrap();

    let (accept, mut accepted) = mpsc::unbounded_channel::<(ProcId, Connection)>();
    server.serve_streams("pair", move |peer, connection| {
        accept.send((peer, connection)).unwrap();
    });

    let near = client
        .open_stream(server.id(), "pair", reach)
        .await
        .unwrap();
    let (peer, far) = accepted.recv().await.unwrap();
    assert_eq!(peer, client.id());
    (near, far)
}

async fn echo_through_a_child(tls: bool) {
    let proc = builder().tls(tls).plugin(Echo).start().await.unwrap();
    let child = proc.spawn([("procs", 1)]).at_rank(0).await.unwrap();

    for reach in [Reach::Network, Reach::SameHost] {
        for len in [0, 1, (8 << 20) + 3] {
            let connection = proc.open_stream(child, ECHO, reach).await.unwrap();
            assert_eq!(connection.is_encrypted(), tls && reach == Reach::Network);

            let sent = random(len);
            let received = round_trip(connection.into_stream().unwrap(), &sent).await;
            assert!(received == sent, "{len} bytes by {reach:?}");
        }
    }
    proc.stop().await;
}

#[tokio::test]
async fn streams_carry_bytes_in_the_clear() {
    echo_through_a_child(false).await;
}

#[tokio::test]
#[cfg_attr(not(feature = "tls"), ignore = "needs the tls feature")]
async fn streams_carry_bytes_under_tls() {
    echo_through_a_child(true).await;
}

/// What reaches the far end's bare socket when `sent` is written to a stream.
async fn on_the_wire(tls: bool, sent: &[u8]) -> Vec<u8> {
    let (near, far) = connected(builder().tls(tls), Reach::Network).await;
    let mut stream = near.into_stream().unwrap();
    stream.write_all(sent).await.unwrap();
    stream.shutdown().await.unwrap();

    let (socket, _) = far.into_parts();
    socket.set_nonblocking(false).unwrap();
    let mut wire = Vec::new();
    (&*socket).read_to_end(&mut wire).unwrap();
    wire
}

#[tokio::test]
#[cfg_attr(not(feature = "tls"), ignore = "needs the tls feature")]
async fn a_stream_encrypts_exactly_if_its_connection_has_tls() {
    let sent = random(1000);
    assert_eq!(on_the_wire(false, &sent).await, sent);

    let wire = on_the_wire(true, &sent).await;
    assert!(wire.len() > sent.len());
    assert!(!wire.windows(16).any(|window| *window == sent[..16]));
}

#[tokio::test]
#[cfg_attr(not(feature = "tls"), ignore = "needs the tls feature")]
async fn a_shutdown_sends_what_tls_still_holds() {
    let (near, far) = connected(builder().tls(true), Reach::Network).await;
    let mut writer = near.into_stream().unwrap();
    let mut reader = far.into_stream().unwrap();

    // With nobody reading, the socket fills up, and the last write is left in the session.
    let chunk = random(100_000);
    let mut written = writer.write(&chunk).await.unwrap();
    let mut write_now = || {
        let write = tokio::task::unconstrained(writer.write(&chunk));
        futures_util::FutureExt::now_or_never(write)
    };
    while let Some(count) = write_now() {
        written += count.unwrap();
    }

    let mut received = Vec::new();
    tokio::try_join!(writer.shutdown(), reader.read_to_end(&mut received)).unwrap();
    assert_eq!(received.len(), written);
}

/// Reads `len` bytes from a blocking socket, as a plugin that drives TLS itself does.
fn decrypt_exactly(tls: &mut Tls, socket: &socket2::Socket, len: usize) -> Vec<u8> {
    let mut received = Vec::new();
    while received.len() < len {
        let count = tls.decrypt(len - received.len(), |_, bytes| received.extend(bytes));
        if count.unwrap() == 0 {
            assert_ne!(tls.receive(socket).unwrap(), 0, "the connection ended");
        }
    }
    received
}

#[tokio::test]
#[cfg_attr(not(feature = "tls"), ignore = "needs the tls feature")]
async fn a_plugin_can_drive_tls_itself() {
    let (near, far) = connected(builder().tls(true), Reach::Network).await;
    let mut stream = far.into_stream().unwrap();
    let (socket, tls) = near.into_parts();
    let mut tls = tls.unwrap();
    socket.set_nonblocking(false).unwrap();

    let fill = |offset: usize, into: &mut [u8]| into.copy_from_slice(&b"ping"[offset..]);
    assert_eq!(tls.send(&socket, 4, fill).unwrap(), 4);
    tls.flush(&socket).unwrap();

    let mut ping = [0; 4];
    stream.read_exact(&mut ping).await.unwrap();
    assert_eq!(&ping, b"ping");

    stream.write_all(b"pong").await.unwrap();
    stream.flush().await.unwrap();
    assert_eq!(decrypt_exactly(&mut tls, &socket, 4), b"pong");
}

#[tokio::test]
async fn only_a_unix_connection_gives_a_unix_socket() {
    let (near, far) = connected(builder(), Reach::SameHost).await;
    let [near, far]: [Socket; 2] = [near, far].map(|end| end.into_unix_socket().unwrap());
    (&*near).write_all(b"!").unwrap();
    assert_eq!((&*far).read(&mut [0; 8]).unwrap(), 1);

    let (near, far) = connected(builder(), Reach::Network).await;
    for end in [near, far] {
        let error = end.into_unix_socket().unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
    }
}

#[tokio::test]
async fn a_stream_needs_a_runtime_and_says_so() {
    let (near, _far) = connected(builder(), Reach::Network).await;
    let outside = std::thread::spawn(|| near.into_stream());
    assert!(outside.join().unwrap().is_err());
}

#[tokio::test]
async fn a_stream_that_cannot_open_says_why() {
    let server = builder().plugin(Echo).start().await.unwrap();
    let client = builder().start().await.unwrap();
    let stranger = Proc::builder().start().await.unwrap();

    let no_service = Rejection::NoService("echo-2".into());
    for reach in [Reach::Network, Reach::SameHost] {
        for (proc, service, expected) in [
            (&client, "echo-2", &no_service),
            (&stranger, ECHO, &Rejection::WrongSecret),
        ] {
            match proc.open_stream(server.id(), service, reach).await {
                Err(Error::Rejected { reason, .. }) => assert_eq!(&reason, expected),
                other => panic!("{other:?}"),
            }
        }
    }

    let too_long = "x".repeat(1025);
    let opened = client
        .open_stream(server.id(), &too_long, Reach::Network)
        .await;
    assert!(matches!(opened, Err(Error::Setting(_))), "{opened:?}");
}

#[tokio::test]
async fn a_stop_releases_what_plugins_keep() {
    /// Its destructor calls back into the table that held it.
    struct State(Proc);

    impl Drop for State {
        fn drop(&mut self) {
            self.0.extension::<Self>();
        }
    }

    let proc = builder().start().await.unwrap();
    let first = proc.insert_extension(Arc::new(State(proc.downgrade())));
    let second = proc.insert_extension(Arc::new(State(proc.downgrade())));
    assert!(Arc::ptr_eq(&first, &second));

    let state = Arc::downgrade(&first);
    drop(first);
    drop(second);

    // This task lasts as long as the shared thread, and holds the proc as a plugin's would.
    let (running, thread_ended) = oneshot::channel::<()>();
    let held = proc.downgrade();
    let thread: SharedThread = proc.shared_thread().unwrap();
    thread.handle().unwrap().spawn(async move {
        let _running = running;
        let _held = held;
        std::future::pending::<()>().await;
    });
    drop(thread);

    proc.stop().await;
    thread_ended.await.unwrap_err();
    assert!(state.upgrade().is_none());
}

#[tokio::test]
async fn a_stopped_proc_keeps_no_extension() {
    let proc = builder().start().await.unwrap();
    proc.stop().await;

    let state = proc.insert_extension(Arc::new(proc.downgrade()));

    assert_eq!(Arc::strong_count(&state), 1);
    assert!(proc.extension::<Proc>().is_none());
}

#[tokio::test]
async fn a_recipient_of_a_stopped_proc_is_closed() {
    let proc = builder().start().await.unwrap();
    let (probe, _) = probe_on(&proc, "probe", &proc).await;
    let early = probe.recipient::<Record>().unwrap();

    proc.stop().await;
    let late = probe.recipient::<Record>().unwrap();
    eventually(|| !early.connected() && !late.connected()).await;
}

#[tokio::test]
async fn settings_are_read_as_the_mesh_reads_its_own() {
    if role().is_none() {
        let mut test = rerun("with settings");
        test.envs([
            ("A_SIZE", " '64k' "),
            ("A_TIME", "1.5s"),
            ("A_SWITCH", "maybe"),
            ("NOTHING", ""),
        ]);

        let output = test.output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        return;
    }

    assert_eq!(setting("A_SIZE", "a size", parse_size), Ok(Some(65_536)));
    assert_eq!(setting("NOTHING", "a size", parse_size), Ok(None));

    let time = setting("A_TIME", "a time", parse_duration);
    assert_eq!(time, Ok(Some(Duration::from_millis(1500))));

    let error = setting("A_SWITCH", "on or off", parse_switch).unwrap_err();
    assert_eq!(
        error.to_string(),
        r#"A_SWITCH is "maybe", but must be on or off"#
    );
}

#[tokio::test]
async fn state_has_been_dropped_when_a_stop_returns() {
    /// Its destructor tells whether the stop had been announced by then.
    struct State {
        proc: Proc,
        was_stopped: std::sync::mpsc::Sender<bool>,
    }

    impl Drop for State {
        fn drop(&mut self) {
            let was_stopped = futures_util::FutureExt::now_or_never(self.proc.stopped()).is_some();
            self.was_stopped.send(was_stopped).unwrap();
        }
    }

    let proc = builder().start().await.unwrap();
    let (was_stopped, seen) = std::sync::mpsc::channel();
    proc.insert_extension(Arc::new(State {
        proc: proc.downgrade(),
        was_stopped,
    }));

    proc.stop().await;
    assert_eq!(seen.try_recv(), Ok(false));
}
