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

impl Sink {
    async fn write(self, bytes: Vec<u8>) {
        let write = move || match self {
            Self::Stdout => io::stdout().write_all(&bytes),
            Self::Stderr => io::stderr().write_all(&bytes),
        };

        // A slow terminal must hold up the child, not the I/O thread.
        let _ = tokio::task::spawn_blocking(write).await;
    }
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
    let mut tagged = Vec::new();
    let mut last_line = Vec::new();
    // What the test harness prints before the test is left out.
    let mut in_banner = in_test && sink == Sink::Stdout;

    loop {
        let mut line = Vec::new();
        let read = (&mut pipe)
            .take(MAX_LINE)
            .read_until(b'\n', &mut line)
            .await;
        let has_ended = matches!(read, Ok(0) | Err(_));

        in_banner &= matches!(line.trim_ascii(), b"" | b"running 1 test");
        if !line.is_empty() && !in_banner {
            let text = line.strip_suffix(b"\n").unwrap_or(&line);
            tagged.extend([b"[", tag.as_bytes(), b"] ", text, b"\n"].concat());
        }
        if !line.trim_ascii().is_empty() {
            last_line = line;
        }

        // Lines that came together are written together.
        let has_more_lines = pipe.buffer().contains(&b'\n');
        if !tagged.is_empty() && !has_more_lines {
            sink.write(std::mem::take(&mut tagged)).await;
        }

        if has_ended {
            return String::from_utf8_lossy(last_line.trim_ascii()).into_owned();
        }
    }
}
