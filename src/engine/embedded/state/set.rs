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
    /// A copy of `settings.rules`, which never change, so that reading them takes no lock.
    pub rules: KeyRules,
    pub settings: RwLock<SetSettings>,
    pub filter: LiveFilter,
    /// Traffic since the start, which is not stored.
    pub counters: SetCounters,
    /// As of the last commit.
    pub counts: Mutex<Counts>,
    pub holders: Mutex<Holders>,
    pub queue: Queue,
    /// While the set is being swept, no expiry is folded.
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
        if !self.holders.lock().is_live(id, now) {
            return Err(Error::LeaseLapsed);
        }
        Ok(())
    }
}
