//! The one connection to a primary, and the task that owns it. Queued calls go out together as a
//! round, so small requests share a round trip, a sync and a `WAIT`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{Pipeline, ServerError, Value};
use tokio::sync::{mpsc, oneshot};

use super::address::NodeAddress;
use super::backlog::{self, Backlog};
use super::call::{ScriptCall, ScriptReply};
use super::errors::{error_in, explain};
use super::node::{Dialer, NodeClient};
use super::safety;
use crate::util::millis;

/// A node's settings can change while it runs, so they are checked again after this long.
const RECHECK_AFTER: Duration = Duration::from_secs(5);

/// The error codes with which a node turns a call away without running it.
///
/// `ASK` is never followed: a partition that is split between two nodes cannot decide a claim, so
/// the call is retried until the slot has moved.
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

#[derive(Clone)]
pub enum Fault {
    /// The call certainly did not run, so it may be sent again.
    NotRun(String),
    /// The call may have run.
    Failed(String),
}

pub type Outcome = Result<ScriptReply, Fault>;

pub struct QueuedCall {
    pub call: Arc<ScriptCall>,
    /// How many replicas the primary must have.
    pub required_replicas: u32,
    /// The task that sent the call, which stands for one request or one background job.
    pub sender: Option<tokio::task::Id>,
    pub reply: oneshot::Sender<Outcome>,
}

impl QueuedCall {
    /// How many replicas must confirm this call.
    fn awaited_replicas(&self) -> u32 {
        if self.call.waits {
            self.required_replicas
        } else {
            0
        }
    }

    fn weight(&self) -> usize {
        backlog::weight(self.call.command.args_iter().len(), self.call.bytes())
    }
}

pub type CallQueue = mpsc::UnboundedSender<QueuedCall>;

/// A connection to a node that has passed the checks in [`safety`].
struct CheckedNode {
    node: NodeClient,
    /// Whether a round goes in a `MULTI`. Kvrocks syncs once for a `MULTI`, and only inside one is
    /// a script atomic across a crash. Redis needs neither, and refuses a `MULTI` that crosses
    /// slots.
    transactional: bool,
    checked_at: Instant,
}

/// The result of the `WAIT` that ends a round.
struct Confirmation {
    wanted: u32,
    /// How many replicas confirmed the round, or why `WAIT` failed.
    reached: Result<u32, String>,
}

struct Connection {
    dialer: Arc<Dialer>,
    address: NodeAddress,
    /// `None` before the first round and after a failure, so that the next round dials.
    checked: Option<CheckedNode>,
    /// The last failure that was logged, so that a lasting fault is logged once.
    last_complaint: Option<String>,
}

/// Starts the connection's task, which runs until the returned queue is dropped.
pub fn spawn(dialer: Arc<Dialer>, address: NodeAddress) -> CallQueue {
    let (queue, calls) = mpsc::unbounded_channel();
    let connection = Connection {
        dialer,
        address,
        checked: None,
        last_complaint: None,
    };
    tokio::spawn(connection.run(calls));
    queue
}

impl Connection {
    async fn run(mut self, mut calls: mpsc::UnboundedReceiver<QueuedCall>) {
        let mut backlog = Backlog::new();
        loop {
            // Take in all that is queued, and wait for a call only if there is nothing to send.
            let mut next = calls.try_recv().ok();
            if next.is_none() && backlog.is_empty() {
                let Some(queued) = calls.recv().await else {
                    return;
                };
                next = Some(queued);
            }
            while let Some(queued) = next {
                let weight = queued.weight();
                backlog.push(queued.sender, queued, weight);
                next = calls.try_recv().ok();
            }

            let mut round = backlog.next_round();
            round.retain(|queued| !queued.reply.is_closed());
            if !round.is_empty() {
                self.serve_round(round).await;
            }
        }
    }

    /// Sends a round, and gives each caller its outcome.
    async fn serve_round(&mut self, round: Vec<QueuedCall>) {
        let outcomes = match self.send_round(&round).await {
            Ok(outcomes) => outcomes,
            Err(fault) => round.iter().map(|_| Err(fault.clone())).collect(),
        };
        for (queued, outcome) in round.into_iter().zip(outcomes) {
            match &outcome {
                Err(Fault::Failed(why)) if self.last_complaint.as_ref() != Some(why) => {
                    tracing::warn!("{why}");
                    self.last_complaint = Some(why.clone());
                }
                Ok(_) if queued.awaited_replicas() > 0 => self.last_complaint = None,
                _ => {}
            }
            let _ = queued.reply.send(outcome);
        }
    }

    /// Pipelines the calls and one `WAIT`. Returns each call's outcome, or a fault that all share.
    async fn send_round(&mut self, round: &[QueuedCall]) -> Result<Vec<Outcome>, Fault> {
        let mut checked = self.take_checked_node(&round[0]).await?;
        let wanted = round
            .iter()
            .map(QueuedCall::awaited_replicas)
            .max()
            .unwrap_or(0);
        let commands = self.commands(round, checked.transactional, wanted);
        let mut values = checked
            .node
            .exchange(&commands)
            .await
            .map_err(Fault::Failed)?;

        let confirmation = self.pop_confirmation(&mut values, wanted);
        if checked.transactional {
            values = self.results_of_transaction(values, round.len())?;
        }
        let connection_id = checked.node.connection_id;
        if !values.iter().any(needs_redial) {
            self.checked = Some(checked);
        }

        let settle = |(queued, value)| self.settle(queued, value, &confirmation, connection_id);
        Ok(round.iter().zip(values).map(settle).collect())
    }

    /// Takes the connection for a round, after dialling or checking the node if that is due.
    async fn take_checked_node(&mut self, first: &QueuedCall) -> Result<CheckedNode, Fault> {
        let mut node = match self.checked.take() {
            Some(checked) if checked.checked_at.elapsed() < RECHECK_AFTER => return Ok(checked),
            Some(checked) => checked.node,
            None => NodeClient::dial_for_scripts(&self.dialer, &self.address)
                .await
                .map_err(Fault::NotRun)?,
        };

        let info = node.info().await.map_err(Fault::NotRun)?;
        let is_replicated = first.required_replicas > 0;
        safety::check(&mut node, &info, &self.dialer, is_replicated)
            .await
            .map_err(Fault::Failed)?;
        safety::check_log(&mut node, &info, first.call.scratch_key())
            .await
            .map_err(Fault::NotRun)?;
        Ok(CheckedNode {
            node,
            transactional: info.is_kvrocks(),
            checked_at: Instant::now(),
        })
    }

    fn commands(&self, round: &[QueuedCall], transactional: bool, replicas: u32) -> Pipeline {
        // The three more are MULTI, EXEC and WAIT.
        let mut commands = Pipeline::with_capacity(round.len() + 3);
        if transactional {
            commands.cmd("MULTI");
        }
        for queued in round {
            commands.add_command(queued.call.command.clone());
        }
        if transactional {
            commands.cmd("EXEC");
        }
        if replicas > 0 {
            // Replicas get a fifth of the timeout. A limit of zero would wait for ever.
            let wait_millis = millis(self.dialer.timeout / 5).max(1);
            commands.cmd("WAIT").arg(replicas).arg(wait_millis);
        }
        commands
    }

    /// Removes the reply to `WAIT` from a round's replies. A round that wants no replicas has none.
    fn pop_confirmation(&self, values: &mut Vec<Value>, wanted: u32) -> Confirmation {
        let reply = if wanted > 0 { values.pop() } else { None };
        let reached = match reply {
            Some(Value::Int(reached)) => Ok(u32::try_from(reached).unwrap_or(0)),
            Some(Value::ServerError(error)) => Err(explain(&self.address, &error.into())),
            _ => Ok(0),
        };
        Confirmation { wanted, reached }
    }

    /// The calls' results, which are all inside the last of `values`: the reply to `EXEC`.
    fn results_of_transaction(
        &self,
        mut values: Vec<Value>,
        calls: usize,
    ) -> Result<Vec<Value>, Fault> {
        let fault = match values.pop() {
            Some(Value::Array(results)) if results.len() == calls => return Ok(results),
            Some(Value::ServerError(error)) => self.fault_of(error),
            _ => Fault::Failed("the store dropped a transaction".into()),
        };
        // `EXECABORT` says only that the transaction did not run. The cause is in an earlier reply.
        if let Fault::NotRun(_) = fault
            && let Some(cause) = values.iter().find_map(error_in)
        {
            return Err(Fault::NotRun(explain(&self.address, &cause)));
        }
        Err(fault)
    }

    /// Shows one call's reply to its observer, and decides whether the caller may act on it.
    fn settle(
        &self,
        queued: &QueuedCall,
        value: Value,
        confirmation: &Confirmation,
        connection_id: u64,
    ) -> Outcome {
        if let Value::ServerError(error) = value {
            return Err(self.fault_of(error));
        }
        let Confirmation { wanted, reached } = confirmation;
        let confirmed = *reached.as_ref().unwrap_or(&0) >= queued.awaited_replicas();
        if let Some(observer) = &queued.call.observer {
            observer(&value, confirmed);
        }
        if confirmed {
            return Ok(ScriptReply {
                value,
                connection_id,
            });
        }
        match reached {
            Ok(reached) => Err(Fault::Failed(format!(
                "only {reached} of the {wanted} required replicas of the store at {} confirmed a \
                 write: bring them back, or lower --store-replicas if they are gone for good",
                self.address
            ))),
            Err(why) => Err(Fault::Failed(why.clone())),
        }
    }

    fn fault_of(&self, error: ServerError) -> Fault {
        let is_turned_away = TURNED_AWAY.contains(&error.code());
        let why = explain(&self.address, &error.into());
        if is_turned_away {
            Fault::NotRun(why)
        } else {
            Fault::Failed(why)
        }
    }
}

/// Whether a reply calls for a new connection, which loads the scripts again and looks the host
/// name up again.
fn needs_redial(value: &Value) -> bool {
    match value {
        Value::ServerError(error) => matches!(error.code(), "NOSCRIPT" | "READONLY"),
        _ => false,
    }
}
