//! The second part of a round: what must hold once the faults have ended. Only damage calls for an
//! operator, and no request here is tried twice.

use std::thread::sleep;
use std::time::Duration;

use firstseen::Error;
use firstseen::internals::engine::Engine;

use crate::client::Client;
use crate::damage;
use crate::machine::{self, uptime};
use crate::model::Work;
use crate::plan::one_in;
use crate::server::Connection;
use crate::set::HOSTS;
use crate::stream::{Progress, Stream};
use crate::world::{World, check_bounds, runs};

/// Enough for blocks that failed to be read again, and for flushes and merges to be retried.
const RECOVERY: Duration = Duration::from_secs(22);

/// What the tables of an empty store may take, beside the race's keys.
const LEFTOVER_BYTES: u64 = 400_000;

pub fn check(world: &mut World, hurt: Option<Vec<Vec<u8>>>, is_last_round: bool) {
    tell!("calm");
    if let Some(hurt) = hurt {
        repair(world, &hurt);
    }
    world.start_unless_running().unwrap();
    sleep(RECOVERY);
    check_bounds(world.has_failed_reads, world.is_robbed);

    let server = world.server.connection().unwrap();
    world.race.check(server, &[]);
    for client in &mut world.clients {
        if exists(client, server) {
            check_keys(client, server, &[]);
            check_count(client, server);
        }
    }
    if is_last_round || one_in(&mut world.rng, 3) {
        for client in &mut world.clients {
            if exists(client, server) {
                drain_queue(client, server);
            }
        }
    }
    if is_last_round || one_in(&mut world.rng, 4) {
        free_everything(&mut world.clients, server);
    }
    check_bounds(world.has_failed_reads, false);
    if is_last_round || one_in(&mut world.rng, 4) {
        world.server.stop_and_verify();
    }
}

fn exists(client: &mut Client, server: &Connection) -> bool {
    if client.set.call(server, |_| async { Ok(()) }).is_ok() {
        return true;
    }
    for key in client.model.possible() {
        client.model.hear_read(key, uptime(), None);
    }
    false
}

/// Damage costs only the keys in the damaged block, both before the repair and after.
fn repair(world: &mut World, hurt: &[Vec<u8>]) {
    if world.start_unless_running().is_ok() {
        sleep(RECOVERY);
        let server = world.server.connection().unwrap();
        world.race.check(server, hurt);
        for client in &mut world.clients {
            if exists(client, server) {
                check_keys(client, server, hurt);
            }
        }
    }
    world.server.repair().unwrap();
    damage::clear_kept_files();
    world.start_unless_running().unwrap();
    world.race.forget(hurt);
    for client in &mut world.clients {
        client.note_repair(world.server.connection().unwrap(), hurt);
    }
}

fn check_keys(client: &mut Client, server: &Connection, hurt: &[Vec<u8>]) {
    let mut keys = client.model.possible();
    if !hurt.is_empty() {
        // In the oldest run, nothing tells that a damaged block lacked an absent key.
        keys = client.model.lasting();
        let hurt = client.set.keys_in(hurt);
        keys.retain(|key| !hurt.contains(key));
    }
    for keys in keys.chunks(50) {
        client.check(server, keys).unwrap();
        client.look_up(server, keys).unwrap();
    }
}

/// Keys only expire meanwhile, so an export lies between two counts.
fn check_count(client: &Client, server: &Connection) {
    let count = || {
        let params = client
            .set
            .call(server, |set| async move { set.params().await });
        params.unwrap().count
    };
    let before = count();
    let mut stream = Stream::begin(server, &client.set, &client.model, false).unwrap();
    let exported = loop {
        match stream.read_chunk(server, &client.set).unwrap() {
            Progress::Reading(rest) => stream = rest,
            Progress::Ended { keys } => break keys,
        }
    };
    let after = count();
    assert!(
        (after..=before).contains(&exported),
        "{exported} keys, and a count of {after}"
    );
}

/// Each unfinished key is handed out, however full the disk is.
fn drain_queue(client: &mut Client, server: &Connection) {
    tell!("{} drains its queue", client.set.name);
    client.end_leases(server).unwrap();
    client
        .open_lease(server, Duration::from_secs(100_000))
        .unwrap();
    // The turn of a delayed key may yet have to come.
    for _ in 0..2 {
        while client.reclaim(server).unwrap() > 0 {
            client.ack_held(server).unwrap();
        }
        sleep(Duration::from_secs(3));
    }
    let left = client
        .model
        .certain(uptime(), |work| work == Work::Unfinished);
    assert!(left.is_empty(), "{left:?} were not handed out");
    client.end_leases(server).unwrap();
}

/// Removals work however full the disk is, and give it back.
fn free_everything(clients: &mut [Client], server: &Connection) {
    for client in clients.iter_mut() {
        if !exists(client, server) {
            continue;
        }
        tell!("{} removes its keys", client.set.name);
        check_readiness(client, server);
        client.end_leases(server).unwrap();
        match client.rng.u8(..3) {
            0 => client.delete_set(server).unwrap(),
            1 => {
                for host in 0..HOSTS {
                    client.remove_host(server, host).unwrap();
                }
            }
            _ => {
                for keys in client.model.possible().chunks(50) {
                    client.remove(server, keys).unwrap();
                }
            }
        }
    }
    for client in clients.iter_mut() {
        client.finish_stream(server);
    }

    let began = uptime();
    while table_bytes() > LEFTOVER_BYTES {
        let free = machine::with(|machine| machine.disk.free());
        assert!(
            uptime() < began + 4 * RECOVERY,
            "{} bytes stay, and {free} are free",
            table_bytes()
        );
        sleep(Duration::from_secs(1));
    }
    clients[0].set.put(server, "bloom").unwrap();
    clients[0].claim_new(server, None, None).unwrap();
}

/// A server that refuses an ordinary claim is not ready.
fn check_readiness(client: &mut Client, server: &Connection) {
    let is_ready = || {
        server
            .call(|engine| async move { engine.ready().await })
            .is_ok()
    };
    let was_ready = is_ready();
    match client.claim_new(server, None, None) {
        Ok(()) => {}
        Err(Error::Unavailable(why)) if why.contains("No space") => {
            assert!(!was_ready || !is_ready(), "the server is ready, but {why}");
            client.model.give_up();
        }
        Err(other) => panic!("{other}"),
    }
}

fn table_bytes() -> u64 {
    let extents = runs().into_iter().flatten();
    extents
        .map(|extent| extent["table"]["block_bytes"].as_u64().unwrap())
        .sum()
}
