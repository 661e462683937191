//! A call of a script, and its reply.

use redis::{Arg, Cmd, ToRedisArgs, Value};

/// A call's command is `EVALSHA`, a digest, the number of keys, the keys, and the arguments.
const FIRST_KEY: usize = 3;

/// One script to run.
pub struct ScriptCall {
    pub slot: u16,
    pub command: Cmd,
    /// Whether the reply counts only once the primary's replicas have what the script saw and wrote.
    pub waits: bool,
    pub observer: Option<Observer>,
}

/// Is given a call's reply, and whether the replicas confirmed it. Observers run in the order in
/// which the node ran the calls, even if a caller has stopped waiting.
pub type Observer = Box<dyn Fn(&Value, bool) + Send + Sync>;

pub struct ScriptReply {
    pub value: Value,
    /// Two replies with the same connection id came from the same process of the store.
    pub connection_id: u64,
}

impl ScriptCall {
    /// Appends arguments. Tuples and lists are flattened.
    pub fn with(mut self, arguments: impl ToRedisArgs) -> Self {
        self.command.arg(arguments);
        self
    }

    pub fn bytes(&self) -> usize {
        let length = |argument: Arg<&[u8]>| match argument {
            Arg::Simple(bytes) => bytes.len(),
            _ => 0,
        };
        self.command.args_iter().map(length).sum()
    }

    /// The script's first key, which is in the call's slot and never exists between scripts.
    pub(super) fn scratch_key(&self) -> &[u8] {
        match self.command.args_iter().nth(FIRST_KEY) {
            Some(Arg::Simple(key)) => key,
            _ => unreachable!("a call is EVALSHA, a digest, a count and at least one key"),
        }
    }
}
