//! A loopback proxy that spoils a real server's answers.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

/// Returns the proxy's URL. `spoil` may change each piece that the server sends, and returns
/// whether to cut the connection after it.
pub fn start(
    server: SocketAddr,
    spoil: impl FnMut(&mut Vec<u8>) -> bool + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let spoil = Arc::new(Mutex::new(spoil));
    thread::spawn(move || {
        for client in listener.incoming() {
            let spoil = spoil.clone();
            thread::spawn(move || relay(client?, server, |piece| spoil.lock()(piece)));
        }
    });
    url
}

/// A proxy that cuts off everything past this many bytes of answers.
pub fn cutting_after(server: SocketAddr, mut bytes: usize) -> String {
    start(server, move |piece| {
        piece.truncate(bytes);
        bytes -= piece.len();
        bytes == 0
    })
}

pub fn find(piece: &[u8], text: &str) -> Option<usize> {
    memchr::memmem::find(piece, text.as_bytes())
}

fn relay(
    mut client: TcpStream,
    server: SocketAddr,
    spoil: impl Fn(&mut Vec<u8>) -> bool,
) -> io::Result<()> {
    let mut server = TcpStream::connect(server)?;
    let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Both)));
    loop {
        let mut piece = vec![0; 64 << 10];
        let length = server.read(&mut piece)?;
        piece.truncate(length);
        let cut = length == 0 || spoil(&mut piece);
        client.write_all(&piece)?;
        if cut {
            return client.shutdown(Shutdown::Both);
        }
    }
}
