//! The one connection to a primary. Queued calls go out together as a round, so small requests
//! share a round trip, a sync and a `WAIT`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{Pipeline, ServerError, Value};
use tokio::sync::{mpsc, oneshot};

use super::address::NodeAddress;
use super::backlog::{self, Backlog};
use super::node::{self, Dialer, NodeClient};
use super::{ScriptCall, ScriptReply, safety};

/// A node's settings can change while it runs.
const RECHECK_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub enum Fault {
    /// The call certainly did not run, so it may be sent again.
    NotRun(String),
    /// It may have run.
    Failed(String),
}

pub struct QueuedCall {
    pub call: Arc<ScriptCall>,
    /// How many replicas the primary must have.
    pub required: u32,
    /// The task that sent it, which stands for one request or one background job.
    pub sender: Option<tokio::task::Id>,
    pub reply: oneshot::Sender<Result<ScriptReply, Fault>>,
}

impl QueuedCall {
    /// How many replicas must confirm it.
    fn replicas(&self) -> u32 {
        if self.call.waits { self.required } else { 0 }
    }
}

pub type CallQueue = mpsc::UnboundedSender<QueuedCall>;

struct CheckedNode {
    node: NodeClient,
    /// Kvrocks syncs once for a `MULTI`, and only there is a script atomic across a crash. Redis
    /// needs neither, and refuses a `MULTI` that crosses slots.
    transactional: bool,
    at: Instant,
}

struct Connection {
    dialer: Arc<Dialer>,
    address: NodeAddress,
    connection: Option<CheckedNode>,
    last_complaint: Option<String>,
}

/// The connection runs until its queue is dropped.
pub fn spawn(dialer: Arc<Dialer>, address: NodeAddress) -> CallQueue {
    let (queue, mut jobs) = mpsc::unbounded_channel::<QueuedCall>();
    let mut connection = Connection {
        dialer,
        address,
        connection: None,
        last_complaint: None,
    };
    tokio::spawn(async move {
        let mut backlog = Backlog::new();
        loop {
            let mut next = jobs.try_recv().ok();
            if next.is_none() && backlog.is_empty() {
                let Some(job) = jobs.recv().await else { return };
                next = Some(job);
            }
            while let Some(job) = next {
                let weight = backlog::weight(job.call.command.args_iter().len(), job.call.bytes());
                backlog.push(job.sender, job, weight);
                next = jobs.try_recv().ok();
            }
            let mut round = backlog.next_round();
            round.retain(|job| !job.reply.is_closed());
            if !round.is_empty() {
                connection.serve(round).await;
            }
        }
    });
    queue
}

impl Connection {
    async fn serve(&mut self, round: Vec<QueuedCall>) {
        let outcomes = match self.run(&round).await {
            Ok(outcomes) => outcomes,
            Err(fault) => round.iter().map(|_| Err(fault.clone())).collect(),
        };
        for (job, outcome) in round.into_iter().zip(outcomes) {
            match &outcome {
                Err(Fault::Failed(why)) if self.last_complaint.as_ref() != Some(why) => {
                    tracing::warn!("{why}");
                    self.last_complaint = Some(why.clone());
                }
                Ok(_) if job.replicas() > 0 => self.last_complaint = None,
                _ => {}
            }
            let _ = job.reply.send(outcome);
        }
    }

    async fn run(
        &mut self,
        round: &[QueuedCall],
    ) -> Result<Vec<Result<ScriptReply, Fault>>, Fault> {
        let mut checked = self.connect(&round[0]).await?;
        let wanted = round.iter().map(QueuedCall::replicas).max().unwrap_or(0);
        let commands = self.commands(round, checked.transactional, wanted);
        let mut values = (checked.node.exchange(&commands).await).map_err(Fault::Failed)?;

        let reached = match values.pop_if(|_| wanted > 0) {
            Some(Value::Int(reached)) => Ok(u32::try_from(reached).unwrap_or(0)),
            Some(Value::ServerError(error)) => Err(node::explain(&self.address, &error.into())),
            _ => Ok(0),
        };
        if checked.transactional {
            values = match values.pop() {
                Some(Value::Array(results)) if results.len() == round.len() => results,
                Some(Value::ServerError(error)) => return Err(self.abort(error, &values)),
                _ => return Err(Fault::Failed("the store dropped a transaction".into())),
            };
        }
        // A new connection loads the scripts again, and looks the name up again.
        let needs_redial = |value: &Value| match value {
            Value::ServerError(error) => matches!(error.code(), "NOSCRIPT" | "READONLY"),
            _ => false,
        };
        let connection = checked.node.id;
        if !values.iter().any(needs_redial) {
            self.connection = Some(checked);
        }
        let settle = |(job, value): (&QueuedCall, Value)| {
            if let Value::ServerError(error) = value {
                return Err(self.fault(error));
            }
            let confirmed = *reached.as_ref().unwrap_or(&0) >= job.replicas();
            if let Some(observer) = &job.call.observer {
                observer(&value, confirmed);
            }
            if confirmed {
                return Ok(ScriptReply { value, connection });
            }
            let reached = reached.clone().map_err(Fault::Failed)?;
            Err(Fault::Failed(format!(
                "only {reached} of the {wanted} required replicas of the store at {} confirmed a \
                 write: bring them back, or lower --store-replicas if they are gone for good",
                self.address
            )))
        };
        Ok(round.iter().zip(values).map(settle).collect())
    }

    fn commands(&self, round: &[QueuedCall], transactional: bool, replicas: u32) -> Pipeline {
        let mut commands = Pipeline::with_capacity(round.len() + 3);
        if transactional {
            commands.cmd("MULTI");
        }
        for job in round {
            commands.add_command(job.call.command.clone());
        }
        if transactional {
            commands.cmd("EXEC");
        }
        if replicas > 0 {
            // Zero would wait for ever.
            let patience = crate::util::millis(self.dialer.timeout / 5).max(1);
            commands.cmd("WAIT").arg(replicas).arg(patience);
        }
        commands
    }

    async fn connect(&mut self, job: &QueuedCall) -> Result<CheckedNode, Fault> {
        let mut node = match self.connection.take() {
            Some(checked) if checked.at.elapsed() < RECHECK_AFTER => return Ok(checked),
            Some(checked) => checked.node,
            None => (NodeClient::dial_for_scripts(&self.dialer, &self.address).await)
                .map_err(Fault::NotRun)?,
        };
        let info = node.info().await.map_err(Fault::NotRun)?;
        let (scratch_key, is_replicated) = (job.call.scratch_key(), job.required > 0);
        (safety::check(&mut node, &info, &self.dialer, is_replicated).await)
            .map_err(Fault::Failed)?;
        (safety::check_log(&mut node, &info, scratch_key).await).map_err(Fault::NotRun)?;
        Ok(CheckedNode {
            node,
            transactional: info.is_kvrocks(),
            at: Instant::now(),
        })
    }

    /// `EXECABORT` says only that a transaction did not run. The cause is in an earlier reply.
    fn abort(&self, error: ServerError, earlier: &[Value]) -> Fault {
        match (self.fault(error), earlier.iter().find_map(node::error_in)) {
            (Fault::NotRun(_), Some(cause)) => Fault::NotRun(node::explain(&self.address, &cause)),
            (fault, _) => fault,
        }
    }

    /// `ASK` is never followed: a partition that is split between two nodes cannot decide a claim,
    /// so the call waits until the slot has moved.
    fn fault(&self, error: ServerError) -> Fault {
        const TURNED_AWAY: [&str; 8] = [
            "MOVED",
            "ASK",
            "TRYAGAIN",
            "CLUSTERDOWN",
            "LOADING",
            "BUSY",
            "NOSCRIPT",
            "EXECABORT",
        ];
        let turned_away = TURNED_AWAY.contains(&error.code());
        let why = node::explain(&self.address, &error.into());
        if turned_away {
            Fault::NotRun(why)
        } else {
            Fault::Failed(why)
        }
    }
}
