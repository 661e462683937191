//! Cuts off a client that is slow over a request's headers.
//!
//! hyper has a single timer that covers both the idle wait between two requests and the second
//! request's headers. The listener sets that timer to the long `idle_timeout`. The timer here adds
//! the short `header_timeout`. It runs from a request's first byte. Headers that begin in the same
//! read as the request before them get only hyper's timer.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

/// How far a connection's request has come. Only the connection's own task touches it: the
/// fields are atomic only so that the task is `Send`.
pub struct RequestProgress {
    in_head: AtomicBool,
    in_handler: AtomicBool,
}

impl RequestProgress {
    pub fn new() -> Self {
        Self {
            in_head: true.into(),
            in_handler: false.into(),
        }
    }

    pub fn head_ended(&self) {
        self.in_head.store(false, Relaxed);
        self.in_handler.store(true, Relaxed);
    }

    pub fn handler_ended(&self) {
        self.in_handler.store(false, Relaxed);
    }
}

/// A stream whose reads fail once a request's headers have taken longer than `timeout`.
pub struct HeadTimer<'a, S> {
    stream: S,
    progress: &'a RequestProgress,
    timeout: Duration,
    /// The timer is created only when a read of headers has to wait, which most never do.
    timer: Option<Pin<Box<Sleep>>>,
}

impl<'a, S> HeadTimer<'a, S> {
    pub fn new(stream: S, progress: &'a RequestProgress, timeout: Duration) -> Self {
        Self {
            stream,
            progress,
            timeout,
            timer: None,
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for HeadTimer<'_, S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let before = buffer.filled().len();
        let read = Pin::new(&mut this.stream).poll_read(cx, buffer);

        if !this.progress.in_head.load(Relaxed) {
            this.timer = None;
            // Bytes that arrive outside a handler begin the next request, unless they are blank:
            // some clients send a spare line break after a body.
            let has_begun = !this.progress.in_handler.load(Relaxed)
                && !buffer.filled()[before..].trim_ascii_start().is_empty();
            this.progress.in_head.store(has_begun, Relaxed);
        } else if read.is_pending() {
            let timer = this
                .timer
                .get_or_insert_with(|| Box::pin(sleep(this.timeout)));
            if timer.as_mut().poll(cx).is_ready() {
                let late = io::Error::new(io::ErrorKind::TimedOut, "slow headers");
                return Poll::Ready(Err(late));
            }
        }
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for HeadTimer<'_, S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
