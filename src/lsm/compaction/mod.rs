//! The background work that writes runs: flushes of memtables, and merges of runs.
//!
//! | Merge | Runs | Range | Why |
//! |---|---|---|---|
//! | Tier | Neighbours of similar size | All keys | Keeps reads fast |
//! | Purge | All | Where a survey or the scrub found dead data | Gives disk back |
//! | Rewrite | One | What is left of a table that was cut or is damaged | Lets its file go |
//!
//! Choosing a job is kept apart from doing it. Start at `Compactor::round`.
//!
//! | File | Job |
//! |---|---|
//! | `situation` | Plain data that describes the runs, the disk and the merges under way |
//! | `planner`, `tiers` | Pure functions that choose the next job from that description |
//! | `crowding` | The limit on the number of runs |
//! | `describe` | Reads the description off the live store |
//! | `merge_step` | Takes one step of a merge |
//! | `survey`, `scrub` | Find dead data, by sampling and by reading everything |
//! | `compactor` | The thread that asks the planner for jobs and does them |
//! | `flush` | The thread that writes sealed memtables as runs |

mod compactor;
mod crowding;
pub mod describe;
mod flush;
mod merge_step;
pub mod planner;
mod scrub;
mod situation;
mod survey;
mod tiers;

pub use compactor::compact_until_closed;
pub use crowding::Crowding;
pub use flush::flush_until_closed;
