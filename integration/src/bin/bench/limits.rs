//! What the machine can do with nothing of ours in the way.
#![allow(unsafe_code)]

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::Arc,
};

use actix::prelude::*;
use actix_mesh::{BoxError, Place, Proc, Spawnable, remote};
use actix_mesh_integration::data::random;
use serde::{Deserialize, Serialize};

const SEED: u64 = 77;

/// Holds random bytes in another process, and serves them from a plain blocking socket.
pub struct Bare {
    bytes: Arc<Vec<u8>>,
    listens_at: SocketAddr,
}

impl Actor for Bare {
    type Context = Context<Self>;
}

impl Spawnable for Bare {
    type Args = usize;

    async fn build(len: usize, _: Place) -> Result<Self, BoxError> {
        let bytes = Arc::new(random(len, SEED));
        let listener = TcpListener::bind("127.0.0.1:0")?;

        let this = Self {
            bytes: bytes.clone(),
            listens_at: listener.local_addr()?,
        };
        std::thread::spawn(move || serve(&listener, &bytes));
        Ok(this)
    }
}

/// Answers each length that the one client sends with that many bytes.
fn serve(listener: &TcpListener, bytes: &[u8]) -> std::io::Result<()> {
    let (mut socket, _) = listener.accept()?;
    socket.set_nodelay(true)?;

    let mut len = [0; 8];
    loop {
        socket.read_exact(&mut len)?;
        socket.write_all(&bytes[..usize::from_le_bytes(len)])?;
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Location")]
struct Locate;

/// Where a [`Bare`]'s bytes can be had.
#[derive(Serialize, Deserialize)]
struct Location {
    listens_at: SocketAddr,
    process: u32,
    /// Their address in that process.
    address: usize,
}

impl Handler<Locate> for Bare {
    type Result = MessageResult<Locate>;

    fn handle(&mut self, _: Locate, _: &mut Context<Self>) -> Self::Result {
        MessageResult(Location {
            listens_at: self.listens_at,
            process: std::process::id(),
            address: self.bytes.as_ptr().addr(),
        })
    }
}

remote!(Bare: Locate);

/// Ways to move up to a given number of bytes. Each fills the start of one target.
pub struct Limits {
    socket: TcpStream,
    process: u32,
    address: usize,
    /// The same bytes as the other process has.
    source: Vec<u8>,
    target: Vec<u8>,
}

/// Runs `copy` on each half of `target`, with its offset, on two threads if it is large enough to
/// gain by that.
fn in_halves(target: &mut [u8], copy: impl Fn(&mut [u8], usize) + Sync) {
    if target.len() <= 1 << 20 {
        copy(target, 0);
        return;
    }

    let (first, second) = target.split_at_mut(target.len() / 2);
    let offset = first.len();
    std::thread::scope(|scope| {
        scope.spawn(|| copy(second, offset));
        copy(first, 0);
    });
}

impl Limits {
    pub async fn start(proc: &Proc, len: usize) -> Result<Self, BoxError> {
        let bare = proc
            .spawn([("procs", 1)])
            .await?
            .spawn::<Bare>("bare", &len)
            .at_rank(0)
            .await?;
        let Location {
            listens_at,
            process,
            address,
        } = bare.send(Locate).await?;

        let socket = TcpStream::connect(listens_at)?;
        socket.set_nodelay(true)?;

        Ok(Self {
            socket,
            process,
            address,
            source: random(len, SEED),
            target: random(len, 0),
        })
    }

    /// Checks the last copy, and spoils it for the next.
    pub fn check(&mut self, len: usize) {
        assert!(self.target[..len] == self.source[..len]);
        self.target[len - 1] ^= 1;
    }

    /// Asks the other process, and reads its answer from the socket.
    pub fn tcp(&mut self, len: usize) {
        let fetched = self
            .socket
            .write_all(&len.to_le_bytes())
            .and_then(|()| self.socket.read_exact(&mut self.target[..len]));
        fetched.expect("the other process serves");
    }

    /// Has the kernel copy from the other process's memory.
    pub fn cross_process(&mut self, len: usize) {
        in_halves(&mut self.target[..len], |target, offset| {
            for (index, part) in target.chunks_mut(1 << 30).enumerate() {
                let local = libc::iovec {
                    iov_base: part.as_mut_ptr().cast(),
                    iov_len: part.len(),
                };
                let remote = libc::iovec {
                    iov_base: (self.address + offset + (index << 30)) as _,
                    ..local
                };

                // SAFETY: the kernel writes only to `part`, which is borrowed mutably.
                let copied = unsafe {
                    libc::process_vm_readv(self.process as i32, &local, 1, &remote, 1, 0)
                };
                assert_eq!(copied, part.len() as isize);
            }
        });
    }

    pub fn memcpy(&mut self, len: usize) {
        in_halves(&mut self.target[..len], |target, offset| {
            target.copy_from_slice(&self.source[offset..][..target.len()])
        });
    }

    /// A copy with stores that pass the cache by, where the processor has them.
    pub fn streaming(&mut self, len: usize) {
        in_halves(&mut self.target[..len], |target, offset| {
            let source = &self.source[offset..][..target.len()];
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") {
                // SAFETY: AVX2 is there.
                unsafe { stream(target, source) };
                return;
            }
            target.copy_from_slice(source);
        });
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn stream(target: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    // SAFETY: any bytes are a valid vector.
    let (head, vectors, tail) = unsafe { target.align_to_mut::<__m256i>() };
    head.copy_from_slice(&source[..head.len()]);
    tail.copy_from_slice(&source[source.len() - tail.len()..]);

    for (vector, bytes) in vectors
        .iter_mut()
        .zip(source[head.len()..].chunks_exact(32))
    {
        // SAFETY: `bytes` is 32 bytes long, and `vector` is aligned and borrowed mutably.
        unsafe { _mm256_stream_si256(vector, _mm256_loadu_si256(bytes.as_ptr().cast())) };
    }

    _mm_sfence();
}
