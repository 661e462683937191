//! The operations on unfinished keys. Each module imports only from those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `held` | Reads a holder's keys from a partition's index |
//! | `refill` | Moves keys to the queue when their lease has ended or their delay has passed |
//! | `candidates` | Chooses the queued keys that a lease should take next |
//! | `reclaim` | Hands those keys to the lease, so that a retry gets the same ones |
//! | `outcomes` | Acknowledges, fails and requeues keys |
//! | `set_aside` | Lists the keys that are set aside |

mod candidates;
mod held;
pub mod outcomes;
pub mod reclaim;
pub mod refill;
pub mod set_aside;
