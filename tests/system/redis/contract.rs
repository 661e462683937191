//! The contract on each kind of shared store.

use crate::contract::deployment::Deployment;
use crate::contract::{any_servers, limits, one_server};
use crate::support::stores::{Kind, Store, server_on_store};

one_server!(redis: Deployment::on(Store::builder(Kind::Redis), 1, 1));
one_server!(valkey: Deployment::on(Store::builder(Kind::Valkey).replicas(1), 1, 1));
one_server!(kvrocks: Deployment::on(Store::builder(Kind::Kvrocks), 1, 1));
// Fewer partitions than by default make the same paths quicker to test.
one_server!(redis_cluster: Deployment::on(Store::builder(Kind::Redis).cluster(2), 4, 1));
one_server!(kvrocks_cluster:
    Deployment::on(Store::builder(Kind::Kvrocks).cluster(2).replicas(1), 4, 1));
any_servers!(valkey_cluster_through_two_servers:
    Deployment::on(Store::builder(Kind::Valkey).cluster(3).replicas(1), 6, 2));
any_servers!(kvrocks_through_two_servers: Deployment::on(Store::builder(Kind::Kvrocks), 2, 2));

#[test]
fn sets_and_leases_are_limited() {
    let store = Store::builder(Kind::Redis).start();
    limits::sets_and_leases_are_limited(server_on_store(&store));
}
