//! Accepts connections, up to the cap, and drains them at shutdown.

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
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::head_timer::{HeadTimer, Progress};
use super::http::buffers::CONNECTION_BUFFER;
use super::http::gate::Gate;
use super::socket::{self, Socket};
use super::tls::Tls;

/// This many connections past the cap each get one request, so that probes are answered and other
/// clients are told why they are not. Further ones wait in the system's queue.
const SURPLUS: usize = 64;
const SURPLUS_HEADER_TIMEOUT: Duration = Duration::from_secs(2);

/// File descriptors that are kept for the store, or half of them all if that is less.
const STORE_FILES: u64 = 1024;

/// Raises the limit on open files as far as allowed, and says how many of `wanted` connections it
/// has room for. Clients must never take the descriptors that a commit needs.
pub fn connections_that_fit(wanted: u64) -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum.or(Some(wanted + SURPLUS as u64 + STORE_FILES));
    // Where this is refused, the present limit stands.
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let spare = files - STORE_FILES.min(files / 2);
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
        let tcp = socket.listen(4096)?;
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
        drop(self);
        stopping.send_replace(());
        if timeout(gate.app.options.shutdown_timeout, stopping.closed())
            .await
            .is_err()
        {
            let connections = stopping.receiver_count();
            tracing::warn!(
                connections,
                "cutting off requests that did not finish in time"
            );
        }
    }

    async fn accept(&self, gate: &Arc<Gate>, stopping: &watch::Sender<()>) {
        let cap = gate.app.options.max_connections as usize;
        let (within_cap, sockets) = (
            Arc::new(Semaphore::new(cap)),
            Arc::new(Semaphore::new(cap + SURPLUS)),
        );
        while let Ok(descriptor) = sockets.clone().acquire_owned().await {
            let stream = match self.tcp.accept().await {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let permit = within_cap.clone().try_acquire_owned().ok();
            let connection = ClientConnection {
                gate: gate.clone(),
                surplus: permit.is_none(),
                stopping: stopping.subscribe(),
            };
            let tls = self.tls.as_deref().map(Tls::acceptor);
            tokio::spawn(async move {
                let stream = connection.run(stream, tls).await;
                drop(permit);
                socket::close(stream).await;
                drop(descriptor);
            });
        }
    }
}

struct ClientConnection {
    gate: Arc<Gate>,
    surplus: bool,
    /// Shutdown waits until each of these is dropped.
    stopping: watch::Receiver<()>,
}

impl ClientConnection {
    async fn run(mut self, stream: TcpStream, tls: Option<TlsAcceptor>) -> Socket {
        let mut socket = socket::open(stream, self.gate.app.options.write_timeout);
        self.gate.app.metrics.connections.fetch_add(1, Relaxed);
        let ended = match tls {
            None => self.answer(&mut socket).await,
            Some(tls) => Box::pin(self.answer_with_tls(&mut socket, tls)).await,
        };
        if let Err(error) = ended {
            tracing::debug!(%error, "a connection ended early");
        }
        self.gate.app.metrics.connections.fetch_sub(1, Relaxed);
        socket
    }

    fn header_timeout(&self) -> Duration {
        let configured = self.gate.app.options.header_timeout;
        if self.surplus {
            configured.min(SURPLUS_HEADER_TIMEOUT)
        } else {
            configured
        }
    }

    async fn answer_with_tls(&mut self, socket: &mut Socket, tls: TlsAcceptor) -> io::Result<()> {
        let stream = tokio::select! {
            stream = timeout(self.header_timeout(), tls.accept(socket)) => stream??,
            _ = self.stopping.changed() => return Ok(()),
        };
        self.answer(stream).await
    }

    async fn answer(&mut self, stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let (gate, surplus) = (&*self.gate, self.surplus);
        let progress = &Progress::new();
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
            // A handler then outlives a client that vanishes, and so holds its part of the budget
            // for as long as the engine holds its keys.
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
