//! A client's socket, which gives up on a client that has stopped reading.

use std::pin::Pin;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;

/// How long a closing socket waits for each further piece from its client.
const LINGER_GAP: Duration = Duration::from_millis(500);
/// How long a closing socket waits in all.
const LINGER: Duration = Duration::from_secs(5);

const DISCARD_BUFFER_BYTES: usize = 16 << 10;

/// The most unsent bytes that the kernel buffers for one socket.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 64 << 10;

pub type Socket = Pin<Box<TimeoutWriter<TcpStream>>>;

pub fn open(stream: TcpStream, write_timeout: Duration) -> Socket {
    // Setting an option fails only if the connection is already gone, which the first read reports.
    let _ = stream.set_nodelay(true);
    // The kernel's buffers count against a container's memory, and would otherwise take megabytes
    // of an unread answer.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES);
    let mut socket = TimeoutWriter::new(stream);
    socket.set_timeout(Some(write_timeout));
    Box::pin(socket)
}

/// Whether the client has sent bytes that are not read yet. This asks the kernel, because the
/// runtime may not have heard of them.
pub fn has_unread(socket: &Socket) -> bool {
    rustix::io::ioctl_fionread(socket.get_ref()).is_ok_and(|bytes| bytes > 0)
}

/// Discards what the client is still sending. Closing on unread bytes would reset the
/// connection, and the client would see that instead of the answer that says why.
pub async fn close(mut socket: Socket) {
    let _ = socket.shutdown().await;
    let mut waste = vec![0; DISCARD_BUFFER_BYTES];
    let discard = async {
        while let Ok(Ok(read)) = timeout(LINGER_GAP, socket.read(&mut waste)).await {
            if read == 0 {
                break;
            }
        }
    };
    let _ = timeout(LINGER, discard).await;
}
