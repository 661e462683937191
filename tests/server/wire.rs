//! A connection that sends exactly the bytes that it is told to, when it is told to.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use ureq::http::{HeaderMap, HeaderName};

use crate::support::{PATIENCE, Reply, Server};

pub struct Wire(BufReader<TcpStream>);

impl Wire {
    pub fn to(server: &Server) -> Self {
        let stream = TcpStream::connect(server.addr()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    /// For a server that may have answered and closed already.
    pub fn try_send(&mut self, bytes: &str) -> std::io::Result<()> {
        self.0.get_mut().write_all(bytes.as_bytes())
    }

    /// The head of a POST whose body is still to come.
    pub fn head(&mut self, path: &str, length: usize) -> &mut Self {
        self.send(format!(
            "POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
        ))
    }

    pub fn post(&mut self, path: &str, body: &str) -> &mut Self {
        self.head(path, body.len()).send(body)
    }

    pub fn post_chunked(&mut self, path: &str, body: &str) -> &mut Self {
        self.send(format!(
            "POST {path} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        ));
        for piece in body.as_bytes().chunks(5000) {
            self.send(format!("{:x}\r\n", piece.len()))
                .send(piece)
                .send("\r\n");
        }
        self.send("0\r\n\r\n")
    }

    pub fn get(&mut self, path: &str) -> &mut Self {
        self.send(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"))
    }

    /// The next reply; of a stream, only the head.
    pub fn reply(&mut self) -> Reply {
        let mut lines = (&mut self.0).lines().map(Result::unwrap);
        let status = lines.next().expect("a reply")[9..12].parse().unwrap();
        let mut headers = HeaderMap::new();
        for line in lines.take_while(|line| !line.is_empty()) {
            let (name, value) = line.split_once(": ").unwrap();
            headers.insert(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
        }
        let length = headers.get("content-length");
        let mut body = vec![0; length.map_or(0, |n| n.to_str().unwrap().parse().unwrap())];
        self.0.read_exact(&mut body).unwrap();
        Reply {
            status,
            headers,
            body,
        }
    }

    /// All that comes until the server closes the connection.
    pub fn rest(&mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        self.0
            .read_to_end(&mut rest)
            .expect("the server should close the connection");
        rest
    }
}
