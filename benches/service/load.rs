//! The load generator: one thread that writes ready-made bytes and finds where each reply ends.
//!
//! It shares the cores with the server, so it does nothing else while the clock runs.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use memchr::memmem;
use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

use crate::Result;

/// Far shorter than any `Retry-After`, to keep the pressure on.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// A server that completes no batch for this long has hung.
const PATIENCE: Duration = Duration::from_secs(120);

/// How to tell that a reply is whole.
#[derive(Clone, Copy)]
pub enum Framing {
    Http,
    Length(usize),
    Suffix(&'static [u8]),
}

impl Framing {
    fn is_whole(self, reply: &[u8]) -> bool {
        match self {
            Self::Http => http_length(reply).is_some_and(|length| reply.len() >= length),
            Self::Length(length) => reply.len() >= length,
            Self::Suffix(suffix) => reply.ends_with(suffix),
        }
    }
}

fn http_length(reply: &[u8]) -> Option<usize> {
    const NAME: &[u8] = b"content-length: ";
    let digits = &reply[memmem::find(reply, NAME)? + NAME.len()..];
    let digits = &digits[..memchr::memchr(b'\r', digits)?];
    let body: usize = str::from_utf8(digits).ok()?.parse().ok()?;
    Some(memmem::find(reply, b"\r\n\r\n")? + 4 + body)
}

/// Every request of a phase. A batch is `steps` requests, sent in turn on one connection.
pub struct Script {
    pub bytes: Vec<u8>,
    pub steps: usize,
    /// Where each request ends in `bytes`.
    requests: Vec<(usize, Framing)>,
}

impl Script {
    pub fn new(steps: usize, keys: usize) -> Self {
        Self {
            bytes: Vec::with_capacity(keys * 128),
            steps,
            requests: Vec::new(),
        }
    }

    /// Makes a request of the bytes added since the last one.
    pub fn end_request(&mut self, framing: Framing) {
        self.requests.push((self.bytes.len(), framing));
    }

    fn request(&self, index: usize) -> (&[u8], Framing) {
        let start = index.checked_sub(1).map_or(0, |last| self.requests[last].0);
        let (end, framing) = self.requests[index];
        (&self.bytes[start..end], framing)
    }
}

pub struct Outcome {
    pub elapsed: Duration,
    /// One for each request sent, in the script's order.
    pub replies: Vec<Vec<u8>>,
    /// One for each batch, retries included, in the order of completion.
    pub latencies: Vec<Duration>,
    /// Requests sent again after a 503 or a lost connection.
    pub retries: u64,
}

impl Outcome {
    pub fn latency_ms(&self, percentile: usize) -> f64 {
        let mut latencies = self.latencies.clone();
        let rank = (latencies.len() * percentile).div_ceil(100);
        latencies.select_nth_unstable(rank - 1).1.as_secs_f64() * 1e3
    }
}

struct Connection {
    stream: TcpStream,
    /// The request in flight; `None` while pausing, and at the end.
    request: Option<usize>,
    written: usize,
    reply: Vec<u8>,
    batch_began: Instant,
}

impl Connection {
    fn open(address: SocketAddr, poll: &Poll, slot: usize) -> io::Result<Self> {
        let stream = std::net::TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let mut stream = TcpStream::from_std(stream);
        let interest = Interest::READABLE | Interest::WRITABLE;
        poll.registry()
            .register(&mut stream, Token(slot), interest)?;
        Ok(Self {
            stream,
            request: None,
            written: 0,
            reply: Vec::new(),
            batch_began: Instant::now(),
        })
    }

    fn write(&mut self, request: &[u8]) -> io::Result<()> {
        while self.written < request.len() {
            match self.stream.write(&request[self.written..]) {
                Ok(count) => self.written += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Reads what has arrived, and tells whether the reply is whole.
    fn read(&mut self, framing: Framing, buffer: &mut [u8]) -> io::Result<bool> {
        loop {
            match self.stream.read(buffer) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => self.reply.extend_from_slice(&buffer[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
            if framing.is_whole(&self.reply) {
                return Ok(true);
            }
        }
    }
}

struct Pause {
    until: Instant,
    slot: usize,
    request: usize,
}

/// Open connections, ready to play a script. Each has one request in flight at a time.
pub struct Driver<'a> {
    script: &'a Script,
    address: SocketAddr,
    poll: Poll,
    connections: Vec<Connection>,
    paused: VecDeque<Pause>,
    /// The first request of the next batch.
    next: usize,
    deadline: Option<Instant>,
    last_progress: Instant,
    outcome: Outcome,
}

impl<'a> Driver<'a> {
    pub fn connect(script: &'a Script, address: SocketAddr, connections: u32) -> Result<Self> {
        let poll = Poll::new()?;
        let connections = (0..connections as usize)
            .map(|slot| Connection::open(address, &poll, slot))
            .collect::<io::Result<_>>()?;
        let outcome = Outcome {
            elapsed: Duration::ZERO,
            replies: vec![Vec::new(); script.requests.len()],
            latencies: Vec::with_capacity(script.requests.len()),
            retries: 0,
        };
        Ok(Self {
            script,
            address,
            poll,
            connections,
            paused: VecDeque::new(),
            next: 0,
            deadline: None,
            last_progress: Instant::now(),
            outcome,
        })
    }

    /// Sends batches in order until none is left or `limit` has passed, and awaits their replies.
    pub fn play(mut self, limit: Option<Duration>) -> Result<Outcome> {
        let mut events = Events::with_capacity(1024);
        let mut buffer = vec![0; 64 * 1024];
        let began = Instant::now();
        (0..self.connections.len()).for_each(|slot| self.begin_batch(slot, began));
        self.deadline = limit.map(|limit| began + limit);

        while self.outcome.latencies.len() * self.script.steps < self.next {
            match self.poll.poll(&mut events, Some(RETRY_PAUSE)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            for event in &events {
                self.advance(event.token().0, event.is_readable(), &mut buffer);
            }
            let now = Instant::now();
            while let Some(pause) = self.paused.pop_front_if(|pause| pause.until <= now) {
                self.resume(&pause)?;
            }
            if now - self.last_progress > PATIENCE {
                return Err(format!("no batch was answered for {PATIENCE:?}").into());
            }
        }
        self.outcome.elapsed = began.elapsed();
        self.outcome.replies.truncate(self.next);
        Ok(self.outcome)
    }

    fn begin_batch(&mut self, slot: usize, now: Instant) {
        self.last_progress = now;
        if self.next < self.script.requests.len() && self.deadline.is_none_or(|end| now < end) {
            self.connections[slot].batch_began = now;
            self.send(slot, self.next);
            self.next += self.script.steps;
        }
    }

    fn send(&mut self, slot: usize, request: usize) {
        let connection = &mut self.connections[slot];
        connection.request = Some(request);
        connection.written = 0;
        connection.reply.clear();
        self.advance(slot, false, &mut []);
    }

    fn advance(&mut self, slot: usize, readable: bool, buffer: &mut [u8]) {
        let connection = &mut self.connections[slot];
        let Some(request) = connection.request else {
            return;
        };
        let (bytes, framing) = self.script.request(request);
        let whole = match connection.write(bytes) {
            Ok(()) if readable => connection.read(framing, buffer),
            written => written.map(|()| false),
        };
        if matches!(whole, Ok(false)) {
            return;
        }
        connection.request = None;
        if whole.is_err() || connection.reply.starts_with(b"HTTP/1.1 503") {
            self.outcome.retries += 1;
            self.paused.push_back(Pause {
                until: Instant::now() + RETRY_PAUSE,
                slot,
                request,
            });
            return;
        }
        self.outcome.replies[request].clone_from(&connection.reply);
        if (request + 1).is_multiple_of(self.script.steps) {
            let now = Instant::now();
            self.outcome.latencies.push(now - connection.batch_began);
            self.begin_batch(slot, now);
        } else {
            self.send(slot, request + 1);
        }
    }

    /// Retries on a new connection, since a server that refuses a body may not read all of it.
    fn resume(&mut self, pause: &Pause) -> Result<()> {
        let fresh = Connection::open(self.address, &self.poll, pause.slot)
            .map_err(|error| format!("cannot reconnect to the server: {error}"))?;
        self.connections[pause.slot].stream = fresh.stream;
        self.send(pause.slot, pause.request);
        Ok(())
    }
}
