//! Helpers that know nothing of keys or sets: the clock, units, threads, memory and its limit,
//! mapped files, random numbers and TLS identities.

mod clock;
#[cfg(feature = "cli")]
mod identity;
mod mapped;
mod memory;
mod memory_limit;
pub mod open_files;
mod threads;
mod units;

pub use clock::*;
#[cfg(feature = "cli")]
pub use identity::*;
pub use mapped::*;
pub use memory::*;
pub use memory_limit::*;
pub use threads::*;
pub use units::*;

use crate::{Error, Result};

/// A number from the system's generator, for values that nobody may guess or repeat.
pub fn random() -> Result<u64> {
    getrandom::u64()
        .map_err(|e| Error::Unavailable(format!("the system gave no random number: {e}")))
}

#[cfg(feature = "client")]
#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is small and quick to build"
)]
pub fn tls_provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
