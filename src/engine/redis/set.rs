//! One set on a shared store: how its calls are made, and its side of the engine's contract.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use parking_lot::RwLock;
use redis::{FromRedisValue, Value};

use super::Context;
use super::catalog::{Catalog, Listed};
use super::keyspace::Keyspace;
use super::mirror::{Effect, Mirror};
use super::net::{ScriptCall, ScriptReply};
use super::rebuild::FilterTask;
use super::scan::{Form, KeyScan};
use super::store::{Consistency, parse};
use crate::engine::{Chunks, Claim, Entry, KeySet, Params};
use crate::filter::LiveFilter;
use crate::model::key::{KeyBatch, KeyRules, RetryId};
use crate::model::set::SetSettings;
use crate::model::{LeaseId, Work};
use crate::util::clock::millis;
use crate::{Error, Result};

pub struct RedisSet {
    pub context: Arc<Context>,
    pub keyspace: Keyspace,
    pub mirror: Arc<Mirror>,
    pub filter_task: FilterTask,
    settings: RwLock<SetSettings>,
    me: Weak<Self>,
}

impl RedisSet {
    pub fn open(context: &Arc<Context>, listed: &Listed) -> Arc<Self> {
        let Listed { id, settings } = listed.clone();
        let filter = LiveFilter::incomplete(settings.filter, settings.rules.seed, &context.budget);
        let mirror = Mirror::new(filter, settings.rules.clone(), context.tags.len());
        Arc::new_cyclic(|me| Self {
            context: context.clone(),
            keyspace: Keyspace::new(&context.store, &context.tags, id),
            mirror: Arc::new(mirror),
            filter_task: FilterTask::default(),
            settings: RwLock::new(settings),
            me: me.clone(),
        })
    }

    pub fn change(&self, settings: &SetSettings) {
        self.mirror.filter.set_spec(settings.filter);
        self.settings.write().clone_from(settings);
    }

    pub fn name(&self) -> String {
        self.settings.read().name.clone()
    }

    pub fn ttl(&self) -> Option<Duration> {
        self.settings.read().ttl.map(|span| span.0)
    }

    pub fn shared(&self) -> Arc<Self> {
        self.me.upgrade().expect("a set lives only in an Arc")
    }

    /// Sends a call from [`Keyspace::keys_call`], shows its reply to the mirror, and returns the
    /// operation's result.
    pub async fn send(
        &self,
        partition: usize,
        mut call: ScriptCall,
        effect: Effect,
    ) -> Result<ScriptReply> {
        let mirror = self.mirror.clone();
        call.observer = Some(Box::new(move |reply, confirmed| {
            mirror.observe(partition, &effect, reply, confirmed);
        }));
        let ScriptReply { value, connection } = self.keyspace.store.send(call).await?;
        let (_, _, value): (u64, u64, Value) = self.unless_gone(value).await?;
        Ok(ScriptReply { value, connection })
    }

    /// Like `send`, for a call that neither adds nor removes rows.
    pub async fn ask<T: FromRedisValue>(&self, partition: usize, call: ScriptCall) -> Result<T> {
        parse(self.send(partition, call, Effect::None).await?.value)
    }

    /// Sends a call from [`Keyspace::leases_call`].
    pub async fn ask_leases<T: FromRedisValue>(&self, call: ScriptCall) -> Result<T> {
        let reply = self.keyspace.store.send(call).await?;
        self.unless_gone(reply.value).await
    }

    async fn unless_gone<T: FromRedisValue>(&self, value: Value) -> Result<T> {
        if value != Value::Nil {
            return parse(value);
        }
        let (name, catalog) = (
            self.name(),
            Catalog::read(&self.keyspace.store, None).await?,
        );
        if (catalog.sets.get(&name)).is_none_or(|listed| listed.id != self.keyspace.id) {
            return Err(Error::UnknownSet(name));
        }
        Err(Error::Unavailable(format!(
            "the store has lost part of the set {name:?}: bring back the node that held it, \
             restore a backup, or delete the set"
        )))
    }
}

#[async_trait]
impl KeySet for RedisSet {
    fn rules(&self) -> &KeyRules {
        &self.mirror.rules
    }

    fn settings(&self) -> SetSettings {
        self.settings.read().clone()
    }

    async fn claim(&self, keys: Arc<KeyBatch>, claim: Claim) -> Result<Vec<bool>> {
        self.keyspace.store.admit()?;
        // If the lease lapses after this, the keys name a lapsed holder and so are reclaimable.
        if let Some(lease) = claim.lease {
            self.lease_ttl("ttl", lease, Consistency::Primary).await?;
        }
        self.context.timed(self.claim_keys(&keys, &claim)).await
    }

    async fn check(&self, keys: Arc<KeyBatch>) -> Result<Vec<bool>> {
        self.check_keys(&keys).await
    }

    async fn maybe(&self, keys: Arc<KeyBatch>) -> Result<Vec<bool>> {
        self.screen_keys(&keys).await
    }

    async fn lookup(&self, keys: Arc<KeyBatch>) -> Result<Vec<Option<Entry>>> {
        self.look_up_keys(&keys).await
    }

    async fn remove(&self, keys: Arc<KeyBatch>) -> Result<u64> {
        self.context.timed(self.remove_keys(&keys)).await
    }

    async fn remove_prefix(&self, prefix: Vec<u8>) -> Result<u64> {
        self.remove_under(prefix).await
    }

    async fn open_lease(&self, ttl: Duration) -> Result<LeaseId> {
        let lease = LeaseId::random()?;
        let open = self.keyspace.leases_call("open", Consistency::Replicated);
        (self.ask_leases::<()>(open.with((lease.to_string(), millis(ttl))))).await?;
        Ok(lease)
    }

    async fn renew_lease(&self, lease: LeaseId) -> Result<Duration> {
        self.lease_ttl("renew", lease, Consistency::Replicated)
            .await
    }

    async fn release_lease(&self, lease: LeaseId) -> Result<()> {
        let release = self
            .keyspace
            .leases_call("release", Consistency::Replicated);
        self.ask_leases(release.with(lease.to_string())).await
    }

    async fn ack(&self, keys: Arc<KeyBatch>) -> Result<u64> {
        self.context.timed(self.ack_keys(&keys)).await
    }

    async fn reclaim(
        &self,
        lease: LeaseId,
        limit: usize,
        retry_id: Option<RetryId>,
    ) -> Result<Vec<Work>> {
        self.reclaim_keys(lease, limit, retry_id).await
    }

    async fn set_aside(&self, limit: usize) -> Result<Vec<Work>> {
        self.list_set_aside(limit).await
    }

    async fn params(&self) -> Result<Params> {
        let set_status = self.status_after_sweep().await?;
        let live = self.live_leases(Consistency::Primary).await?;
        let sole_writer = self.mirror.unseen_write().is_none();
        let mut filter = self.mirror.filter.stats(set_status.rows());
        // While others write, no rebuild is about to start.
        filter.rebuilding = self.filter_task.is_busy() || (filter.rebuilding && sole_writer);
        Ok(Params {
            keys: self.rules().kind,
            count: set_status.rows(),
            filter,
            traffic: self.mirror.counters.traffic(),
            leases: set_status.lease_stats(&live),
            sole_writer: Some(sole_writer),
        })
    }

    async fn rebuild(&self) -> Result<()> {
        self.mirror.filter.request_rebuild();
        self.start_rebuild();
        Ok(())
    }

    async fn export(&self) -> Result<Chunks<Vec<u8>>> {
        Ok(KeyScan::new(self.shared(), Form::Live, Vec::new())
            .chunks()
            .boxed())
    }
}
