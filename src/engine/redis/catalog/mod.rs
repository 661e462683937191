//! The store's record of itself: its sets, the keys that belong to each, and its replicas.

pub mod keyspace;
pub mod record;
pub mod store_replicas;
