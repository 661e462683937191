//! Accepts connections, up to the cap, and drains them at shutdown.
//!
//! A connection needs a *descriptor* from when it is accepted, but counts against the cap only from
//! its first byte. Until then it is *silent*, and is closed if a new one needs its descriptor.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::head_timer::{HeadTimer, RequestProgress};
use super::http::buffers::CONNECTION_BUFFER;
use super::http::gate::Gate;
use super::silence::{Silence, SilentConnections};
use super::socket::{self, Socket};
use super::tls::Tls;
use crate::util::open_files;

/// This many connections past the cap each get one request, so that probes are answered and other
/// clients are told why they are not. Further ones replace a silent connection, or else wait in the
/// system's queue.
const SURPLUS: usize = 64;
const SURPLUS_HEADER_TIMEOUT: Duration = Duration::from_secs(2);

/// Beside the tables' share, this many file descriptors are kept for the store, or as many again as
/// that share if it is less.
const STORE_FILES: u64 = 1024;

/// How many connections may wait in the system's queue.
const BACKLOG: u32 = 4096;

/// The pause after a failure to accept, such as for lack of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// How many of `wanted` connections fit within the limit on open files. Clients must never take the
/// descriptors that a commit needs.
pub fn connections_that_fit(wanted: u64) -> u64 {
    let for_tables = open_files::for_tables();
    let spare = open_files::limit() - for_tables - STORE_FILES.min(for_tables);
    // A low `ulimit -n` can leave fewer than `SURPLUS`.
    wanted.min(spare.saturating_sub(SURPLUS as u64)).max(1)
}

pub struct Listener {
    tcp: TcpListener,
    tls: Option<Arc<Tls>>,
}

impl Listener {
    pub fn bind(address: SocketAddr, tls: Option<Arc<Tls>>) -> io::Result<Self> {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let tcp = socket.listen(BACKLOG)?;
        Ok(Self { tcp, tls })
    }

    pub fn url(&self) -> io::Result<String> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        Ok(format!("{scheme}://{}", self.tcp.local_addr()?))
    }

    /// Serves until `stop`, then gives the requests under way `shutdown_timeout` to finish.
    pub async fn serve(self, gate: &Arc<Gate>, stop: impl Future<Output = ()>) {
        let (stopping, _) = watch::channel(());
        tokio::select! {
            () = self.accept(gate, &stopping) => {}
            () = stop => {}
        }

        // Close the port first, so that new clients are refused while the others finish.
        drop(self);
        stopping.send_replace(());
        let drained = timeout(gate.app.options.shutdown_timeout, stopping.closed()).await;
        if drained.is_err() {
            let connections = stopping.receiver_count();
            tracing::warn!(
                connections,
                "cutting off requests that did not finish in time"
            );
        }
    }

    /// Starts a task for each connection, for ever.
    async fn accept(&self, gate: &Arc<Gate>, stopping: &watch::Sender<()>) {
        let cap = gate.app.options.max_connections as usize;
        // Every socket holds a descriptor until it is closed. One is kept back for the socket that
        // has been accepted and waits for its own.
        let descriptors = Arc::new(Semaphore::new(cap + SURPLUS - 1));
        let within_cap = Arc::new(Semaphore::new(cap));
        let silent = Arc::new(SilentConnections::default());

        loop {
            let stream = match self.tcp.accept().await {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let descriptor = take_descriptor(&descriptors, &silent).await;

            let connection = ClientConnection {
                gate: gate.clone(),
                within_cap: within_cap.clone(),
                permit: None,
                silent: silent.clone(),
                stopping: stopping.subscribe(),
            };
            let tls = self.tls.as_deref().map(Tls::acceptor);
            tokio::spawn(connection.run(stream, tls, descriptor));
        }
    }
}

/// Waits for a free descriptor, and evicts silent connections meanwhile.
async fn take_descriptor(
    descriptors: &Arc<Semaphore>,
    silent: &SilentConnections,
) -> OwnedSemaphorePermit {
    loop {
        // `acquire_owned` may yield to other tasks even if a descriptor is free, which would evict
        // a connection for nothing.
        if let Ok(descriptor) = descriptors.clone().try_acquire_owned() {
            return descriptor;
        }
        tokio::select! {
            biased;
            Ok(descriptor) = descriptors.clone().acquire_owned() => return descriptor,
            () = silent.evict_oldest() => {}
        }
    }
}

struct ClientConnection {
    gate: Arc<Gate>,
    within_cap: Arc<Semaphore>,
    /// From `within_cap`. A connection that has begun a request and has none is surplus.
    permit: Option<OwnedSemaphorePermit>,
    silent: Arc<SilentConnections>,
    /// Signals the shutdown, which then waits until every connection has dropped its receiver.
    stopping: watch::Receiver<()>,
}

/// How a connection ended.
enum Ended {
    /// It never began a request.
    Silent(Silence),
    Used(io::Result<()>),
}

impl ClientConnection {
    /// Answers the connection's requests, and closes it.
    async fn run(
        mut self,
        stream: TcpStream,
        tls: Option<TlsAcceptor>,
        descriptor: OwnedSemaphorePermit,
    ) {
        let mut socket = socket::open(stream, self.gate.app.options.write_timeout);
        self.gate.app.metrics.connections.fetch_add(1, Relaxed);
        let ended = self.answer_once_heard(&mut socket, tls).await;
        let were_open = self.gate.app.metrics.connections.fetch_sub(1, Relaxed);
        debug_assert!(were_open > 0, "a connection is counted until it ends");

        // Closing can take seconds, in which the socket neither counts against the cap nor holds
        // up a shutdown.
        drop(self);
        match ended {
            Ended::Silent(silence) => {
                // The descriptor must be free before the eviction ends, or another one follows.
                drop(socket);
                drop(descriptor);
                drop(silence);
            }
            Ended::Used(result) => {
                if let Err(error) = result {
                    tracing::debug!(%error, "a connection ended early");
                }
                socket::close(socket).await;
                drop(descriptor);
            }
        }
    }

    async fn answer_once_heard(&mut self, socket: &mut Socket, tls: Option<TlsAcceptor>) -> Ended {
        let mut silence = self.begin_silence();
        self.wait_in_silence(&mut silence, socket.get_ref().peek(&mut [0]))
            .await;
        if !socket::has_unread(socket) {
            return Ended::Silent(silence);
        }
        self.end_silence(silence);

        match tls {
            None => Ended::Used(self.answer(socket).await),
            // The box keeps the large TLS state out of the tasks of plain connections.
            Some(tls) => Box::pin(self.answer_with_tls(socket, tls)).await,
        }
    }

    async fn answer_with_tls(&mut self, socket: &mut Socket, tls: TlsAcceptor) -> Ended {
        let handshake = tokio::select! {
            handshake = timeout(self.header_timeout(), tls.accept(socket)) => handshake,
            _ = self.stopping.changed() => return Ended::Used(Ok(())),
        };
        let mut stream = match handshake {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) => return Ended::Used(Err(error)),
            Err(elapsed) => return Ended::Used(Err(elapsed.into())),
        };

        // A handshake is no request, so the connection is silent again.
        let mut silence = self.begin_silence();
        let read = self.wait_in_silence(&mut silence, stream.fill_buf()).await;
        let has_plaintext = matches!(read, Some(Ok([_, ..])));
        if !has_plaintext && !socket::has_unread(stream.get_ref().0) {
            return Ended::Silent(silence);
        }
        self.end_silence(silence);
        Ended::Used(self.answer(stream).await)
    }

    fn begin_silence(&mut self) -> Silence {
        self.permit = None;
        self.silent.add()
    }

    /// Waits for `first_bytes`, but not past an eviction, a shutdown or `header_timeout`.
    async fn wait_in_silence<T>(
        &self,
        silence: &mut Silence,
        first_bytes: impl Future<Output = T>,
    ) -> Option<T> {
        // A clone, so that a request which has begun after all still sees the shutdown.
        let mut stopping = self.stopping.clone();
        tokio::select! {
            biased;
            read = first_bytes => Some(read),
            () = silence.evicted() => None,
            _ = stopping.changed() => None,
            () = sleep(self.gate.app.options.header_timeout) => None,
        }
    }

    fn end_silence(&mut self, silence: Silence) {
        drop(silence);
        self.permit = self.within_cap.clone().try_acquire_owned().ok();
    }

    fn is_surplus(&self) -> bool {
        self.permit.is_none()
    }

    fn header_timeout(&self) -> Duration {
        let configured = self.gate.app.options.header_timeout;
        if self.is_surplus() {
            configured.min(SURPLUS_HEADER_TIMEOUT)
        } else {
            configured
        }
    }

    async fn answer(&mut self, stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let gate = &*self.gate;
        let surplus = self.is_surplus();
        let progress = &RequestProgress::new();
        let service = service_fn(|request| {
            progress.head_ended();
            async move {
                let response = gate.handle(request, surplus).await;
                progress.handler_ended();
                Ok::<_, Infallible>(response)
            }
        });

        let stream = HeadTimer::new(stream, progress, self.header_timeout());
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(gate.app.options.idle_timeout.max(self.header_timeout()))
            .max_buf_size(CONNECTION_BUFFER)
            .keep_alive(!surplus)
            // With half-close, hyper does not cancel the handler of a client that vanishes. The
            // request thus keeps its memory permit for as long as the engine holds its keys.
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);

        let mut connection = pin!(connection);
        tokio::select! {
            biased;
            ended = connection.as_mut() => return ended.map_err(io::Error::other),
            _ = self.stopping.changed() => connection.as_mut().graceful_shutdown(),
        }
        connection.await.map_err(io::Error::other)
    }
}
