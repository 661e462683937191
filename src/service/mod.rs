//! The operations of firstseen, independent of HTTP. The server and the library both call them.
//!
//! Each operation is one method, which authorises the caller, admits the request, calls the engine,
//! and answers by position. Those on one set belong to [`SetService`], and `claim.rs` is the place
//! to start reading.
//!
//! | Files | Contents |
//! |---|---|
//! | `claim`, `set`, `work`, `inspect` | The operations on one set |
//! | `roles` | Who may do what |
//! | `request`, `columns` | Requests with keys, their answers, and the checks on payloads and versions |
//! | `admission`, `cost`, `budget` | Reserving a request's memory: when, how much, and from which pool |
//! | `host_tally`, `monitor` | Counting hosts, and gathering every set's figures |

mod admission;
pub mod budget;
mod claim;
mod columns;
mod cost;
mod host_tally;
mod inspect;
mod monitor;
mod request;
mod roles;
mod set;
mod work;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use tokio::time::timeout;

pub use cost::COPIES;
pub use request::{
    Answer, BatchSpec, ByPosition, Extras, KeySource, KeysRequest, Limits, Selection, SourceSize,
};
pub use roles::{Operation, Role};
pub use set::SetService;

use crate::engine::{Engine, EngineStats, Params, Put};
use crate::model::memory::RequestMemory;
use crate::model::{SetChange, SetInfo, check_name};
use crate::util::blocking;
use crate::{Error, Result, backup};
use budget::{Budget, Permit, hold};
use monitor::{LatestParams, PROBE_TIMEOUT};

pub struct Service {
    engine: Arc<dyn Engine>,
    latest_params: LatestParams,
    pub limits: Limits,
    pub budget: Arc<Budget>,
}

impl Service {
    pub fn new(engine: Arc<dyn Engine>, limits: Limits, memory: RequestMemory) -> Self {
        let budget = Arc::new(Budget::new(memory, limits.overload_timeout));
        let watched = budget.clone();
        engine.heed(Box::new(move || watched.waiting() > 0));
        Self {
            engine,
            latest_params: LatestParams::default(),
            limits,
            budget,
        }
    }

    /// Finds a set, for one caller's operations.
    pub async fn set(&self, role: Role, name: &str) -> Result<SetService<'_>> {
        role.authorise(Operation::ReadSet)?;
        Ok(SetService {
            set: self.engine.set(name).await?,
            role,
            limits: &self.limits,
            budget: &self.budget,
        })
    }

    /// Reserves the memory for a call of `sets` or `monitor`, and for the answer that is built from
    /// it.
    pub async fn admit_listing(&self) -> Result<Permit> {
        self.budget.reserve_listing(self.stats().await?.sets).await
    }

    pub async fn sets(&self, role: Role) -> Result<Vec<SetInfo>> {
        role.authorise(Operation::ReadSet)?;
        let sets = self.engine.sets().await?;
        Ok(sets.iter().map(|set| set.settings().into()).collect())
    }

    /// Creates or changes a set.
    pub async fn put_set(
        &self,
        role: Role,
        name: &str,
        change: SetChange,
    ) -> Result<(Put, SetInfo)> {
        role.authorise(Operation::CreateSet)?;
        check_name(name)?;
        change.check_size()?;

        // Lacking the right to change a set is an error only if the set exists and would change.
        let may_change = role.authorise(Operation::ChangeSet);
        let put = self
            .engine
            .put_set(name, change.clone(), may_change.is_ok())
            .await?;
        let settings = self.engine.set(name).await?.settings();
        if put == Put::Refused {
            // A worker that only spells out a default asks for no change.
            let asked = SetInfo::from(change.apply(&settings)?);
            if asked != SetInfo::from(settings.clone()) {
                may_change?;
            }
        }
        Ok((put, settings.into()))
    }

    pub async fn delete_set(&self, role: Role, name: &str) -> Result<()> {
        role.authorise(Operation::DeleteSet)?;
        self.engine.delete_set(name).await
    }

    pub async fn backup(&self, role: Role) -> Result<BoxStream<'static, Result<Bytes>>> {
        role.authorise(Operation::Backup)?;
        let permit = self.budget.admit_stream()?;
        Ok(hold(permit, backup::encode(self.engine.dump().await?)))
    }

    /// The engine's gauges, and the parameters of each set. A store that is down gives no sets.
    pub async fn monitor(&self, role: Role) -> Result<(EngineStats, Vec<(String, Params)>)> {
        role.authorise(Operation::Monitor)?;
        let sets = self.latest_params.of_each_set(&*self.engine).await;
        Ok((self.stats().await?, sets))
    }

    /// Asks the engine on a blocking thread, because it may list the data folder.
    async fn stats(&self) -> Result<EngineStats> {
        let engine = self.engine.clone();
        blocking(move || Ok(engine.stats())).await
    }

    /// Whether claims can be served. Anybody may ask.
    pub async fn ready(&self) -> Result<()> {
        match timeout(PROBE_TIMEOUT, self.engine.ready()).await {
            Ok(readiness) => readiness,
            Err(_) => Err(Error::Unavailable(
                "the store does not answer: check its health".into(),
            )),
        }
    }

    pub async fn close(&self) -> Result<()> {
        self.engine.close().await
    }
}
