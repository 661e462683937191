//! The compactor: one thread that chooses merges and takes their steps in turn, so that a small
//! merge never waits for the whole of a large one. With cores to spare, tiers step side by side.
//!
//! | Merge | Runs | Range | Why |
//! |---|---|---|---|
//! | Tier | Neighbours of similar size | All keys | Keeps reads fast |
//! | Purge | All | Where a survey or the scrub found dead data | Gives disk back |
//! | Rewrite | One | What is left of a table that was cut or is damaged | Lets its file go |

mod compactor;
pub mod flush;
mod merge_step;
mod scrub;
mod survey;
mod tiers;

pub use compactor::compact_until_closed;
