//! The values that every layer shares, and the pure rules about them: keys and batches, set
//! settings, rows, leases and unfinished keys, the sizes of filters, and the memory plan. Nothing
//! here does I/O.

mod key;
mod lease;
mod listing;
pub mod memory;
mod record;
mod set;
pub mod sizing;
mod unfinished;

pub use key::*;
pub use lease::*;
pub use listing::*;
pub use record::*;
pub use set::*;
pub use unfinished::*;
