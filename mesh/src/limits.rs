//! Every bound on what a proc holds or accepts. docs/mesh.md lists them for users.

use std::time::Duration;

/// The largest serialized message or reply: 256 MiB of data, and 1 MiB for what surrounds it.
pub const MAX_MESSAGE_SIZE: usize = 257 << 20;

/// The longest name of an actor, in bytes.
pub(crate) const MAX_NAME: usize = 1024;
/// The stack that decoding one message may use, which bounds its nesting.
pub(crate) const DECODE_STACK: usize = 512 << 10;

/// Bytes that one proc may have waiting in one remote actor's mailbox.
pub(crate) const WINDOW: usize = 4 << 20;
/// What a message counts for beyond its payload, so that tiny ones are bounded too.
pub(crate) const MESSAGE_OVERHEAD: usize = 128;
/// Bytes for one actor that a sender holds back before it refuses sends that can't wait.
pub(crate) const BACKLOG: usize = 64 << 20;
/// Messages in a mailbox beyond which senders in the same proc wait.
pub(crate) const LOCAL_WINDOW: usize = 1024;
/// Messages in a mailbox beyond which the same proc's sends that can't wait are refused.
pub(crate) const LOCAL_BACKLOG: usize = 65_536;
/// Async handlers that one actor runs at once.
pub(crate) const MAX_RUNNING: usize = 16_384;
/// The size of their messages, together, beyond which no further one starts.
pub(crate) const MAX_RUNNING_BYTES: usize = 1 << 30;

/// Connections that have yet to prove the secret. One more evicts the oldest.
pub(crate) const MAX_HANDSHAKES: usize = 256;
/// How long a connection may take to prove it.
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a recipient waits for an actor that isn't there, unless it is given a timeout.
pub(crate) const SERVER_WAIT: Duration = Duration::from_secs(30);
/// Ended procs, and ended actors, whose cause is remembered.
pub(crate) const REMEMBERED_ENDS: usize = 65_536;
/// Procs in one shape.
pub(crate) const MAX_RANKS: usize = 1 << 20;
