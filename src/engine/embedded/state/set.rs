//! What the engine keeps in memory about one set.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, RwLock};

use super::holders::Holders;
use super::queue::Queue;
use crate::engine::SetCounters;
use crate::engine::embedded::schema::{Counts, SetId};
use crate::filter::LiveFilter;
use crate::model::{KeyRules, LeaseId, SetSettings};
use crate::util::Millis;
use crate::{Error, Result};

pub struct SetState {
    pub id: SetId,
    pub rules: KeyRules,
    pub settings: RwLock<SetSettings>,
    pub filter: LiveFilter,
    pub counters: SetCounters,
    pub counts: Mutex<Counts>,
    pub holders: Mutex<Holders>,
    pub queue: Queue,
    /// While this is set, no expiry is folded.
    pub is_sweeping: AtomicBool,
    pub deleted: AtomicBool,
}

impl SetState {
    pub fn new(id: SetId, settings: SetSettings, filter: LiveFilter) -> Self {
        Self {
            id,
            rules: settings.rules.clone(),
            settings: RwLock::new(settings),
            filter,
            counters: SetCounters::default(),
            counts: Mutex::default(),
            holders: Mutex::default(),
            queue: Queue::new(),
            is_sweeping: AtomicBool::new(false),
            deleted: AtomicBool::new(false),
        }
    }

    pub fn settings(&self) -> SetSettings {
        self.settings.read().clone()
    }

    pub fn counts(&self) -> Counts {
        *self.counts.lock()
    }

    /// A read calls this last, since a deleted set's rows vanish in the background.
    pub fn check_exists(&self) -> Result<()> {
        if self.deleted.load(Ordering::SeqCst) {
            return Err(Error::UnknownSet(self.settings().name));
        }
        Ok(())
    }

    pub fn check_lease(&self, id: LeaseId, now: Millis) -> Result<()> {
        self.check_exists()?;
        let is_live = self.holders.lock().is_live(id, now);
        is_live.then_some(()).ok_or(Error::LeaseLapsed)
    }
}
