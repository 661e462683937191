//! What the engine keeps in memory about its sets: counts, leases, the time, known damage and the
//! hot cache. Nothing here writes to the store.

pub mod cache;
mod conflicts;
pub mod damage;
mod engine;
pub mod holders;
mod set;
pub mod time;

pub use engine::{EngineState, decode_settings, read_counts};
pub use set::{LeaseReceipts, QueueState, SetState};
