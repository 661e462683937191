//! The values that every layer speaks of. Nothing here does I/O.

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
