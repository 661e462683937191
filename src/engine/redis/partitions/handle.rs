//! One set's partitions, and how a script is sent to them. Every operation is built on this.

use std::sync::Arc;

use redis::{FromRedisValue, ToRedisArgs, Value};

use super::filter_task::FilterTask;
use super::mirror::{Effect, Mirror};
use crate::engine::redis::catalog::keyspace::Keyspace;
use crate::engine::redis::catalog::record::{Catalog, ListedSet};
use crate::engine::redis::context::Context;
use crate::engine::redis::net::{ScriptCall, ScriptReply};
use crate::engine::redis::store::client::Consistency::{self, Replicated};
use crate::engine::redis::store::client::parse;
use crate::filter::LiveFilter;
use crate::{Error, Result};

pub struct Partitions {
    /// The set's name.
    pub name: String,
    pub context: Arc<Context>,
    pub keyspace: Keyspace,
    pub mirror: Arc<Mirror>,
    pub filter_task: FilterTask,
}

impl Partitions {
    pub fn new(context: &Arc<Context>, listed: &ListedSet) -> Self {
        let ListedSet { id, settings } = listed;
        let filter =
            LiveFilter::incomplete(settings.filter_spec(), settings.rules.seed, &context.budget);
        let mirror = Mirror::new(filter, settings.rules.clone(), context.tags.len());
        Self {
            name: settings.name.clone(),
            context: context.clone(),
            keyspace: Keyspace::new(&context.store, &context.tags, *id),
            mirror: Arc::new(mirror),
            filter_task: FilterTask::default(),
        }
    }

    /// A call of keys.lua whose reply a client may act on.
    pub fn call(&self, partition: usize, op: &str) -> ScriptCall {
        self.keyspace.keys_call(partition, op, Replicated)
    }

    /// Runs an operation of work.lua.
    pub async fn ask_work<T: FromRedisValue>(
        &self,
        partition: usize,
        op: &str,
        arguments: impl ToRedisArgs,
        consistency: Consistency,
    ) -> Result<T> {
        let call = self.keyspace.work_call(partition, op, consistency);
        self.ask(partition, call.with(arguments)).await
    }

    /// Sends a call of keys.lua or work.lua, shows its reply to the mirror, and returns the
    /// operation's result.
    pub async fn send(
        &self,
        partition: usize,
        mut call: ScriptCall,
        effect: Effect,
    ) -> Result<ScriptReply> {
        debug_assert_eq!(
            call.slot,
            self.keyspace.slot_of(partition),
            "a reply's fences are credited to the partition that was called"
        );
        let mirror = self.mirror.clone();
        call.observer = Some(Box::new(move |reply, confirmed| {
            mirror.observe(partition, &effect, reply, confirmed);
        }));
        let ScriptReply {
            value,
            connection_id,
        } = self.keyspace.store.send(call).await?;
        let (_fence_before, _fence_after, value): (u64, u64, Value) =
            self.parse_unless_gone(value).await?;
        Ok(ScriptReply {
            value,
            connection_id,
        })
    }

    /// Like `send`, for a call that neither adds nor removes rows.
    pub async fn ask<T: FromRedisValue>(&self, partition: usize, call: ScriptCall) -> Result<T> {
        parse(self.send(partition, call, Effect::None).await?.value)
    }

    /// Like `send`, for a call that removes rows. Returns how many live keys were removed.
    pub async fn send_removal(&self, partition: usize, call: ScriptCall) -> Result<u64> {
        let effect = Effect::Removal {
            swaps: self.mirror.swaps(),
        };
        let reply = self.send(partition, call, effect).await?;
        let (live, _removed_keys): (u64, Value) = parse(reply.value)?;
        Ok(live)
    }

    /// Runs an operation of leases.lua.
    pub async fn ask_leases<T: FromRedisValue>(
        &self,
        op: &str,
        arguments: impl ToRedisArgs,
        consistency: Consistency,
    ) -> Result<T> {
        let call = self.keyspace.leases_call(op, consistency).with(arguments);
        let reply = self.keyspace.store.send(call).await?;
        self.parse_unless_gone(reply.value).await
    }

    /// Parses an operation's reply. A string in its place is state.lua's report that the partition
    /// is not whole, which means that the set was deleted or that the store has lost data.
    async fn parse_unless_gone<T: FromRedisValue>(&self, value: Value) -> Result<T> {
        let Value::BulkString(loss) = value else {
            return parse(value);
        };
        let name = &self.name;
        let catalog = Catalog::read(&self.keyspace.store, None).await?;
        let listed_id = catalog.sets.get(name).map(|listed| listed.id);
        if listed_id != Some(self.keyspace.id) {
            return Err(Error::UnknownSet(name.clone()));
        }
        Err(Error::Unavailable(format!(
            "the store has lost part of the set {name:?} ({}): bring back the node that held \
             it, restore a backup into an empty store, or delete the set",
            loss.escape_ascii()
        )))
    }
}
