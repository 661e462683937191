//! The contract on a data folder.

use crate::contract::deployment::Deployment;
use crate::contract::{limits, one_server};
use crate::support::Server;

one_server!(embedded: Deployment::embedded());

#[test]
fn sets_and_leases_are_limited() {
    limits::sets_and_leases_are_limited(Server::builder());
}
