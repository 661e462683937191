//! Stores that an earlier release wrote.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use crate::support::stores::{Kind, Store, server_on_store};
use crate::support::{Server, format_1, format_2};

/// The commands that make each store's keys, and what it must then hold.
type Fixture = (&'static [u8], fn(&Server));

const FIXTURES: [Fixture; 2] = [
    (
        include_bytes!("../../fixtures/format-1-work.resp"),
        format_1::verify,
    ),
    (
        include_bytes!("../../fixtures/format-2-work.resp"),
        format_2::verify,
    ),
];

#[test]
fn a_store_of_each_format_opens_whole() {
    for kind in [Kind::Redis, Kind::Kvrocks] {
        for (commands, verify) in FIXTURES {
            let store = Store::lone(kind);
            let mut connection = TcpStream::connect(("127.0.0.1", store.nodes[0].port)).unwrap();
            connection
                .write_all(&[commands, b"PING\r\n"].concat())
                .unwrap();
            let mut replies = BufReader::new(connection).lines().map(Result::unwrap);
            assert_eq!(
                replies.find(|reply| !reply.starts_with(':')).unwrap(),
                "+PONG"
            );

            // A start that fails leaves the store to the earlier release.
            let meta =
                || store.nodes[0].ask::<Vec<String>>(&["HGETALL", "firstseen:{catalog}:meta"]);
            let before = meta();
            let demanding =
                server_on_store(&store).args(["--store-replicas", "1", "--store-timeout", "2s"]);
            demanding.refused();
            assert_eq!(meta(), before);

            let server = server_on_store(&store).start();
            verify(&server);
            // Servers of the earlier release refuse this.
            let format: u32 = store.nodes[0].ask(&["HGET", "firstseen:{catalog}:meta", "format"]);
            assert_eq!(format, 2);
            // Their scripts that are still under way find no set to change.
            for state in store.keys().iter().filter(|key| key.ends_with(":state")) {
                assert!(!store.nodes[0].ask::<bool>(&["HEXISTS", state, "fence"]));
            }

            let mut names = store
                .keys()
                .into_iter()
                .filter(|key| key.ends_with(":rows"));
            store.nodes[0].run(&format!("DEL {}", names.next().unwrap()));
            let backup = server.try_send("GET", "/backup", b"");
            assert!(!backup.is_ok_and(|reply| reply.status == 200));
        }
    }
}
