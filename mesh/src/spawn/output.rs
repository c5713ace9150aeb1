//! Passes a child's output on, each line tagged with its rank.

use std::io::{self, Write};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

/// A longer line is passed on in pieces.
const MAX_LINE: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sink {
    Stdout,
    Stderr,
}

/// Returns the last line that wasn't blank, which often says why a child died.
pub(super) async fn forward(
    pipe: Option<impl AsyncRead + Unpin>,
    tag: &str,
    sink: Sink,
    in_test: bool,
) -> String {
    let Some(mut pipe) = pipe.map(BufReader::new) else {
        return String::new();
    };
    let (mut tagged, mut last) = (Vec::new(), Vec::new());
    let mut in_banner = in_test && sink == Sink::Stdout;
    loop {
        let mut line = Vec::new();
        let ended = !matches!(
            (&mut pipe)
                .take(MAX_LINE)
                .read_until(b'\n', &mut line)
                .await,
            Ok(1..)
        );
        in_banner &= matches!(line.trim_ascii(), b"" | b"running 1 test");
        if !line.is_empty() && !in_banner {
            tagged.extend(
                [
                    b"[",
                    tag.as_bytes(),
                    b"] ",
                    line.strip_suffix(b"\n").unwrap_or(&line),
                    b"\n",
                ]
                .concat(),
            );
        }
        if !line.trim_ascii().is_empty() {
            last = line;
        }
        if !tagged.is_empty() && !pipe.buffer().contains(&b'\n') {
            let lines = std::mem::take(&mut tagged);
            // A slow terminal must hold up the child, not the I/O thread.
            let _ = tokio::task::spawn_blocking(move || match sink {
                Sink::Stdout => io::stdout().write_all(&lines),
                Sink::Stderr => io::stderr().write_all(&lines),
            })
            .await;
        }
        if ended {
            return String::from_utf8_lossy(last.trim_ascii()).into_owned();
        }
    }
}
