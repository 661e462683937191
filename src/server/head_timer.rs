//! Cuts off a client that is slow over a request's headers.
//!
//! hyper has one timer for the wait between two requests and for the headers of the second. That
//! one is set to the long wait. This one runs from a request's first byte, or on a new connection
//! from the start. Headers that begin in one read with the request before them get the long wait.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

/// How far a connection's request has come. Only the connection's own task touches it.
pub struct Progress {
    in_head: AtomicBool,
    in_handler: AtomicBool,
}

impl Progress {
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

pub struct HeadTimer<'a, S> {
    stream: S,
    progress: &'a Progress,
    timeout: Duration,
    /// Made only once headers keep us waiting, which most never do.
    timer: Option<Pin<Box<Sleep>>>,
}

impl<'a, S> HeadTimer<'a, S> {
    pub fn new(stream: S, progress: &'a Progress, timeout: Duration) -> Self {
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
            // Some clients send a spare line break after a body.
            let has_begun = !this.progress.in_handler.load(Relaxed)
                && !buffer.filled()[before..].trim_ascii_start().is_empty();
            this.progress.in_head.store(has_begun, Relaxed);
        } else if read.is_pending() {
            let timer = (this.timer).get_or_insert_with(|| Box::pin(sleep(this.timeout)));
            let late = |()| Err(io::Error::new(io::ErrorKind::TimedOut, "slow headers"));
            return timer.as_mut().poll(cx).map(late);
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
