//! The node's end of the virtio serial port, as an asynchronous stream.
//!
//! tokio's pipes would not do: they take a short read to mean that nothing more is waiting, and this
//! device hands over one buffer at a time.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::fs::OFlags;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub(super) struct SerialPort(AsyncFd<File>);

impl SerialPort {
    #[allow(unsafe_code)]
    pub async fn open() -> io::Result<Self> {
        // The kernel adds the port some time after it has found the device.
        for _ in 0..600 {
            for entry in std::fs::read_dir("/dev")? {
                let entry = entry?;
                if entry.file_name().as_encoded_bytes().starts_with(b"vport") {
                    let flags = OFlags::NONBLOCK.bits().cast_signed();
                    let file =
                        File::options().read(true).write(true).custom_flags(flags).open(entry.path())?;
                    // SAFETY: a `File` owns its descriptor, and this one is never replaced.
                    return Ok(Self(unsafe { AsyncFd::register(file) }?));
                }
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Err(io::ErrorKind::NotFound.into())
    }
}

impl AsyncRead for SerialPort {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        loop {
            let mut guard = ready!(self.0.poll_read_ready(context))?;
            let room = buffer.initialize_unfilled_to(buffer.remaining().min(4096));
            if let Ok(read) = guard.try_io(|port| port.get_ref().read(room)) {
                return Poll::Ready(read.map(|length| buffer.advance(length)));
            }
        }
    }
}

impl AsyncWrite for SerialPort {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            let mut guard = ready!(self.0.poll_write_ready(context))?;
            if guard.ready().is_write_closed() {
                return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
            }
            if let Ok(written) = guard.try_io(|port| port.get_ref().write(bytes)) {
                return Poll::Ready(written);
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
