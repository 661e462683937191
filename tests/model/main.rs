//! Seeded runs of every operation on each engine, with every answer compared to the model's.
//!
//! `MODEL_SEED` picks the run, and `MODEL_STEPS` its length. A failing test prints both.

#[path = "../support/mod.rs"]
pub mod support;

mod embedded;
#[cfg(feature = "system-tests")]
mod redis;
mod run;
