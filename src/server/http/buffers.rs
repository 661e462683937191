//! What receiving a body and sending an answer have in common: which bytes are charged to the
//! memory budget, and for how long.

use bytes::Bytes;

/// The size of a connection's own buffer. A body or an answer that fits in it is not charged.
pub const CONNECTION_BUFFER: usize = 32 << 10;

/// Wraps `bytes` so that their `charge` to the memory budget is held until the last clone of them
/// is dropped.
pub fn charged(bytes: Vec<u8>, charge: impl Send + 'static) -> Bytes {
    struct Charged<C> {
        bytes: Vec<u8>,
        _charge: C,
    }
    impl<C> AsRef<[u8]> for Charged<C> {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    Bytes::from_owner(Charged {
        bytes,
        _charge: charge,
    })
}
