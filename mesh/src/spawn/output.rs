//! Passes a child's output on to its owner's, each line tagged with its rank.
//!
//! A pipe is read on only once its last lines have been written, on whichever host. So a slow
//! terminal holds up the child, and no memory grows.

use std::{
    io::{self, Write},
    sync::Arc,
};

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, BufReader},
    sync::Mutex,
};

use crate::{ActorId, BoxError, Plugin, Proc, ProcId, RemoteAddr, node::Node};

/// A longer line is passed on in pieces.
const MAX_LINE: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Sink {
    Stdout,
    Stderr,
}

impl Sink {
    async fn write(self, bytes: Bytes) {
        let write = move || match self {
            Self::Stdout => io::stdout()
                .write_all(&bytes)
                .and_then(|()| io::stdout().flush()),
            Self::Stderr => io::stderr().write_all(&bytes),
        };

        // A slow terminal must hold up the child, not the I/O thread.
        let _ = tokio::task::spawn_blocking(write).await;
    }
}

/// Lets a proc write the output of its children on other hosts.
pub(crate) struct Printing;

impl Plugin for Printing {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        proc.export(Printer::NAME, Printer::default().start())?;
        Ok(())
    }
}

/// Its writes take turns, so that the output of any number of children holds two threads at most.
#[derive(Default)]
pub(super) struct Printer {
    stdout: Arc<Mutex<()>>,
    stderr: Arc<Mutex<()>>,
}

impl Printer {
    const NAME: &str = "$printer";

    pub fn on(owner: ProcId, from: &Arc<Node>) -> RemoteAddr<Self> {
        RemoteAddr::new(from.clone(), ActorId::new(owner, Self::NAME))
    }
}

impl Actor for Printer {
    type Context = Context<Self>;
}

/// Whole lines, with their tags. It is answered once they are written.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Print(Sink, Bytes);

impl Handler<Print> for Printer {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, Print(sink, lines): Print, _: &mut Context<Self>) -> Self::Result {
        let lock = match sink {
            Sink::Stdout => self.stdout.clone(),
            Sink::Stderr => self.stderr.clone(),
        };

        Box::pin(async move {
            let _held = lock.lock().await;
            sink.write(lines).await;
        })
    }
}

crate::remote!(Printer: Print);

/// What a remote owner can no longer take goes to this process's own output.
async fn write(lines: Bytes, sink: Sink, remote_owner: Option<&RemoteAddr<Printer>>) {
    if let Some(printer) = remote_owner
        && printer.send(Print(sink, lines.clone())).await.is_ok()
    {
        return;
    }
    sink.write(lines).await;
}

/// The length of the first line. A lone carriage return ends one too, so that progress bars move.
fn end_of_line(bytes: &[u8]) -> Option<usize> {
    let end = bytes
        .iter()
        .position(|byte| matches!(byte, b'\n' | b'\r'))?;
    Some(
        end + if bytes[end..].starts_with(b"\r\n") {
            2
        } else {
            1
        },
    )
}

/// The next line with its ending, or a piece of a long one. It is empty once the pipe has ended.
async fn read_line(pipe: &mut BufReader<impl AsyncRead + Unpin>) -> Vec<u8> {
    let mut line = Vec::new();

    while let Ok(buffer @ [_, ..]) = pipe.fill_buf().await {
        let buffer = &buffer[..buffer.len().min(MAX_LINE - line.len())];
        let end = end_of_line(buffer);
        let taken = end.unwrap_or(buffer.len());

        line.extend(&buffer[..taken]);
        pipe.consume(taken);
        if end.is_some() || line.len() == MAX_LINE {
            break;
        }
    }
    line
}

/// Returns the last line that wasn't blank, which often says why a child died.
pub(super) async fn forward(
    pipe: Option<impl AsyncRead + Unpin>,
    tag: &str,
    sink: Sink,
    remote_owner: Option<&RemoteAddr<Printer>>,
    in_test: bool,
) -> String {
    let Some(mut pipe) = pipe.map(|pipe| BufReader::with_capacity(MAX_LINE, pipe)) else {
        return String::new();
    };
    let mut tagged = Vec::new();
    let mut last_line = Vec::new();
    // What the test harness prints before the test is left out.
    let mut in_banner = in_test && sink == Sink::Stdout;

    loop {
        let line = read_line(&mut pipe).await;
        let has_ended = line.is_empty();

        in_banner &= matches!(line.trim_ascii(), b"" | b"running 1 test");
        if !matches!(line[..], [] | [b'\r']) && !in_banner {
            tagged.extend([b"[", tag.as_bytes(), b"] ", &line].concat());
            if end_of_line(&line).is_none() {
                tagged.push(b'\n');
            }
        }
        if !line.trim_ascii().is_empty() {
            last_line = line;
        }

        // Lines that came together are written together.
        let has_more_lines = end_of_line(pipe.buffer()).is_some();
        if !tagged.is_empty() && !has_more_lines {
            write(std::mem::take(&mut tagged).into(), sink, remote_owner).await;
        }

        if has_ended {
            return String::from_utf8_lossy(last_line.trim_ascii()).into_owned();
        }
    }
}
