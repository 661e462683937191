//! A key with its payload and version, and the report that work on it has failed.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::keys::Key;
use crate::model::{self, MAX_REASON_BYTES};
use crate::util::Span;
use crate::{Error, Result};

/// A key with its payload and its version. Claims take it in place of a plain key, and a reclaim
/// gives it back.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Work {
    /// Spelled as it was first sent.
    pub key: Key,
    /// Text of up to 256 bytes, such as an ETag. A key that is claimed with another version than
    /// the stored one is new again.
    pub version: Option<String>,
    pub(crate) payload: Option<Box<str>>,
}

impl Work {
    /// A key with no payload and no version.
    pub fn new(key: impl AsRef<[u8]>) -> Self {
        Self {
            key: Key(key.as_ref().into()),
            version: None,
            payload: None,
        }
    }

    /// The payload is kept as JSON while the key is unfinished.
    pub fn with_payload(mut self, payload: impl Serialize) -> Result<Self> {
        let json = serde_json::to_string(&payload).map_err(|why| {
            Error::Invalid(format!("the payload cannot be written as JSON: {why}"))
        })?;
        self.payload = if json == "null" {
            None
        } else {
            Some(json.into())
        };
        Ok(self)
    }

    /// Sets [`version`](Self::version).
    pub fn with_version(mut self, version: impl Into<String>) -> Self {
        self.version = Some(version.into());
        self
    }

    /// Reads the payload. A key that has none has `null`, which reads as `None` in an `Option`.
    pub fn payload<T: DeserializeOwned>(&self) -> Result<T> {
        // The parser's own message would quote the payload, which may hold secrets.
        serde_json::from_str(self.payload.as_deref().unwrap_or("null")).map_err(|_| {
            let wanted = std::any::type_name::<T>();
            Error::Invalid(format!("the payload cannot be read as {wanted}"))
        })
    }
}

/// A plain key, which is anything that gives bytes, or a [`Work`].
pub trait AsWork {
    #[doc(hidden)]
    fn parts(&self) -> (&[u8], Option<&Work>);
}

impl<K: AsRef<[u8]>> AsWork for K {
    fn parts(&self) -> (&[u8], Option<&Work>) {
        (self.as_ref(), None)
    }
}

impl AsWork for Work {
    fn parts(&self) -> (&[u8], Option<&Work>) {
        (&self.key.0, Some(self))
    }
}

impl AsWork for &Work {
    fn parts(&self) -> (&[u8], Option<&Work>) {
        (**self).parts()
    }
}

/// A key that failed for good, and is not handed out until it is requeued.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SetAside {
    /// The key, with its payload and version.
    pub work: Work,
    /// How many attempts failed.
    pub attempts: u32,
    /// Why the last attempt failed.
    pub reason: Option<String>,
}

/// Why work on a key failed, and when to try again. Any error converts into one, with its message
/// for the reason.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    reason: Box<str>,
    retry_after: Option<Duration>,
    is_permanent: bool,
}

impl Failure {
    /// The reason is cut to 256 bytes.
    pub fn new(reason: impl AsRef<str>) -> Self {
        let reason = reason.as_ref();
        Self {
            reason: reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].into(),
            retry_after: None,
            is_permanent: false,
        }
    }

    /// The key becomes reclaimable only after this long.
    pub fn retry_after(mut self, delay: Duration) -> Self {
        self.retry_after = Some(delay);
        self
    }

    /// The key is set aside now, whatever attempts it has left.
    pub fn permanent(mut self) -> Self {
        self.is_permanent = true;
        self
    }

    /// The failure as a backend takes it, with `default_delay` if it names no delay of its own.
    pub(super) fn resolve(self, default_delay: Duration) -> model::Failure {
        let delay = self.retry_after.unwrap_or(default_delay);
        let retry_after = if self.is_permanent {
            None
        } else {
            Some(delay.min(*Span::RANGE.end()))
        };
        model::Failure {
            reason: Some(self.reason),
            retry_after,
        }
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::new(error.to_string())
    }
}
