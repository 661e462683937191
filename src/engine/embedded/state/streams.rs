//! The exports and backups under way. Each reads one snapshot at its client's pace, and so keeps
//! the tables that merges have replaced since. On a full disk they can be cut off.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{Error, Result};

/// A stream is not cut off before it has had this long to finish.
const GRACE: Duration = Duration::from_secs(5);

const CUT_OFF: &str = "a backup or an export was cut off, because it kept a full disk from being \
                       freed: free some space or stop the writers, and start it again";

#[derive(Default)]
pub struct Streams {
    open: Mutex<Vec<(Instant, Weak<dyn CutOff>)>>,
}

/// What a stream reads from, until it is cut off.
pub struct Revocable<T> {
    source: Mutex<Option<T>>,
    is_cut_off: AtomicBool,
}

trait CutOff: Send + Sync {
    fn cut_off(&self);
}

impl Streams {
    pub fn open<T: Send + 'static>(&self, source: T) -> Arc<Revocable<T>> {
        let stream = Arc::new(Revocable {
            source: Mutex::new(Some(source)),
            is_cut_off: false.into(),
        });
        let mut open = self.open.lock();
        open.retain(|(_, other)| other.strong_count() > 0);
        open.push((Instant::now(), Arc::<Revocable<T>>::downgrade(&stream)));
        stream
    }

    /// Never waits for a stream, so one that is being read may need a second call.
    pub fn cut_off_old(&self) {
        let open = self.open.lock().clone();
        for (began, stream) in open {
            if began.elapsed() >= GRACE
                && let Some(stream) = stream.upgrade()
            {
                stream.cut_off();
            }
        }
    }
}

impl<T> Revocable<T> {
    pub fn read<U>(&self, read: impl FnOnce(&mut T) -> Result<U>) -> Result<U> {
        match &mut *self.source.lock() {
            Some(source) if !self.is_cut_off.load(Relaxed) => read(source),
            _ => Err(Error::Unavailable(CUT_OFF.into())),
        }
    }
}

impl<T: Send> CutOff for Revocable<T> {
    fn cut_off(&self) {
        if !self.is_cut_off.swap(true, Relaxed) {
            tracing::warn!("{CUT_OFF}");
        }
        if let Some(mut source) = self.source.try_lock() {
            *source = None;
        }
    }
}
