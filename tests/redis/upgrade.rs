//! Stores that an earlier release wrote.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use crate::support::format_1;
use crate::support::stores::{Kind, Store, replica_of};

/// The commands that make the store's keys.
const FORMAT_1: &[u8] = include_bytes!("../fixtures/format-1-work.resp");

#[test]
fn a_store_of_format_1_opens_whole() {
    for kind in [Kind::Redis, Kind::Kvrocks] {
        let store = Store::lone(kind);
        let mut connection = TcpStream::connect(("127.0.0.1", store.nodes[0].port)).unwrap();
        connection
            .write_all(&[FORMAT_1, b"PING\r\n"].concat())
            .unwrap();
        let mut replies = BufReader::new(connection).lines().map(Result::unwrap);
        assert_eq!(
            replies.find(|reply| !reply.starts_with(':')).unwrap(),
            "+PONG"
        );

        format_1::verify(&replica_of(&store).start());
        // Replicas of the earlier release refuse this.
        let format: u32 = store.nodes[0].ask(&["HGET", "firstseen:{catalog}:meta", "format"]);
        assert_eq!(format, 2);
    }
}
