//! A Unix socket whose messages are one byte and perhaps a file.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use actix_mesh::plugin::Socket;
use rustix::{
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags,
    },
    process::{Pid, geteuid},
};
use tokio::io::{Interest, unix::AsyncFd};

const FILE_SPACE: usize = rustix::cmsg_space!(ScmRights(1));

pub(super) struct FileSocket(AsyncFd<Socket>);

impl AsFd for FileSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl FileSocket {
    pub fn new(socket: Socket) -> io::Result<Self> {
        socket.register().map(Self)
    }

    /// The peer's process id, which is `None` if it is in a process namespace that this one can't see.
    pub fn peer_of_same_user(&self) -> io::Result<Option<Pid>> {
        let stream =
            std::os::unix::net::UnixStream::from(OwnedFd::from(self.0.get_ref().try_clone()?));
        let credentials = tokio::net::UnixStream::from_std(stream)?.peer_cred()?;
        if credentials.uid() != geteuid().as_raw() {
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "the two procs run as different users",
            ));
        }
        Ok(credentials.pid().and_then(Pid::from_raw))
    }

    pub async fn send(&self, byte: u8, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let send = |socket: &Socket| {
            let mut space = [MaybeUninit::uninit(); FILE_SPACE];
            let mut files = SendAncillaryBuffer::new(&mut space);
            if file.is_some() {
                files.push(SendAncillaryMessage::ScmRights(file.as_slice()));
            }
            Ok(net::sendmsg(
                socket,
                &[IoSlice::new(&[byte])],
                &mut files,
                SendFlags::NOSIGNAL,
            )?)
        };
        self.0.async_io(Interest::WRITABLE, send).await.map(drop)
    }

    pub async fn receive(&self) -> io::Result<(u8, Option<OwnedFd>)> {
        let receive = |socket: &Socket| {
            let (mut byte, mut space) = ([0], [MaybeUninit::uninit(); FILE_SPACE]);
            let mut files = RecvAncillaryBuffer::new(&mut space);
            if net::recvmsg(
                socket,
                &mut [IoSliceMut::new(&mut byte)],
                &mut files,
                RecvFlags::CMSG_CLOEXEC,
            )?
            .bytes
                == 0
            {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "the other proc closed its socket",
                ));
            }
            let file = files.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            Ok((byte[0], file))
        };
        self.0.async_io(Interest::READABLE, receive).await
    }

    /// Says that nothing more will come from here, and waits until the peer has closed its end.
    pub async fn closed(&self) {
        let _ = self.0.get_ref().shutdown(std::net::Shutdown::Write);
        while let Ok(mut ready) = self.0.readable().await
            && !ready.ready().is_read_closed()
        {
            ready.clear_ready();
        }
    }
}
