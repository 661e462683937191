//! What the engine keeps in memory about its sets: counts, leases, the time, known damage and the
//! hot cache. Nothing here writes to the store.

pub mod cache;
pub mod damage;
mod engine;
pub mod holders;
pub mod time;

pub use engine::{EngineState, LeaseReceipts, QueueState, SetState, decode_settings, read_counts};
