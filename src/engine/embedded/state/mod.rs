//! What the engine keeps in memory: each set's counts, leases and queue, and for all sets the time,
//! known damage, recent writes and the hot cache. Nothing here writes to the store.

pub mod cache;
mod conflicts;
pub mod damage;
mod engine;
pub mod holders;
pub mod queue;
pub mod receipts;
mod set;
pub mod streams;
pub mod time;

pub use engine::{EngineState, decode_settings, read_counts};
pub use set::SetState;
