//! The *catalog*, which is the store's record of itself: its settings and sets (`record`), the
//! store's keys that belong to each set (`keyspace`), and how many replicas an answer waits for
//! (`store_replicas`).

pub mod keyspace;
pub mod record;
pub mod store_replicas;
