//! `firstseen sets`

use std::process::ExitCode;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::config::named;
use super::connect::{ADMIN_TOKEN, Remote, ServerArgs, WORKER_TOKEN};
use super::console::{Console, ConsoleArgs, counted};
use super::output::print_table;
use super::{CommandError, Outcome};
use crate::Error;
use crate::library::backend::Backend;
use crate::model::sizing::FilterKind;
use crate::model::{KeyKind, SetChange, SetInfo, check_name};
use crate::util::{Count, Rate, Size, Span};

/// How many sets `sets list` asks for their counts at a time.
const AT_ONCE: usize = 8;

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  firstseen sets create pages --keys url --ttl 7d --drop-params 'utm_*,sid'
  firstseen sets list
  firstseen sets show pages")]
pub enum SetsCommand {
    /// Print each set's name, kind of keys, count, unfinished and set-aside keys, and ttl
    List(CommonArgs),
    /// Print a set's settings, counts and filter parameters
    Show {
        /// The set's name
        name: String,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// Create a set; one that exists with these settings is left as it is
    Create {
        /// 1 to 64 letters, digits, `.`, `_` and `-`
        name: String,
        #[command(flatten)]
        settings: SetFlags,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// Delete a set with all its keys; needs the admin token
    Delete {
        /// The set's name
        name: String,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        common: CommonArgs,
    },
}

#[derive(clap::Args)]
pub struct CommonArgs {
    #[command(flatten)]
    console: ConsoleArgs,

    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Args)]
pub struct SetFlags {
    /// What makes two keys equal [default: bytes]
    #[arg(long, value_name = "KIND", value_parser = named::<KeyKind>(&["bytes", "url", "integer"]))]
    keys: Option<KeyKind>,

    /// Forget each key this long after its claim, such as 7d
    #[arg(long, value_name = "TIME")]
    ttl: Option<Span>,

    /// URL parameters that do not count, such as 'utm_*,sid'
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    drop_params: Option<Vec<String>>,

    /// Sort each URL's parameters by name
    #[arg(long)]
    sort_query: bool,

    /// Let URLs that differ only in their fragment be different keys
    #[arg(long)]
    keep_fragment: bool,

    /// The kind of filter [default: bloom, or bitmap for integers]
    #[arg(long, value_name = "KIND")]
    #[arg(value_parser = named::<FilterKind>(&["bloom", "counting", "cuckoo", "bitmap"]))]
    filter: Option<FilterKind>,

    /// How many keys the filter is sized for at first, such as 100M; it grows with the set
    #[arg(long, value_name = "N")]
    capacity: Option<Count>,

    /// The filter's false-positive rate, which affects only speed [default: 1%]
    #[arg(long, value_name = "P")]
    fpr: Option<Rate>,

    /// The filter's memory, such as 50MB; also caps its growth
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
}

impl From<SetFlags> for SetChange {
    fn from(flags: SetFlags) -> Self {
        let drop_params = flags.drop_params.unwrap_or_default();
        let drop_params = drop_params.iter().map(|name| name.trim().into()).collect();
        Self {
            // The defaults are spelled out, so that a set with other settings does not pass for
            // this one.
            keys: Some(flags.keys.unwrap_or_default()),
            ttl: Some(flags.ttl),
            keep_fragment: Some(flags.keep_fragment),
            sort_query: Some(flags.sort_query),
            drop_params: Some(drop_params),
            filter: flags.filter,
            capacity: flags.capacity,
            fpr: flags.fpr,
            memory: flags.memory,
        }
    }
}

impl CommonArgs {
    fn connect(self, token_variable: &'static str) -> Outcome<(Remote, Console)> {
        let console = self.console.start_waiting();
        Ok((self.server.connect(token_variable, &console)?, console))
    }
}

pub fn run(command: SetsCommand) -> Outcome {
    match command {
        SetsCommand::List(common) => list(common)?,
        SetsCommand::Show { name, common } => show(&name, common)?,
        SetsCommand::Create {
            name,
            settings,
            common,
        } => {
            let (remote, console) = common.connect(WORKER_TOKEN)?;
            let outcome = if create(&remote, &name, settings.into())? {
                "created"
            } else {
                "found"
            };
            console.summary(format_args!("{outcome} the set {name:?}"));
        }
        SetsCommand::Delete { name, yes, common } => delete(&name, yes, common)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn list(common: CommonArgs) -> Outcome<()> {
    let (remote, console) = common.connect(WORKER_TOKEN)?;
    let server = remote.client.transport();
    let row = async |set: SetInfo| {
        let params = match server.params(&set.name).await {
            // The set was deleted after it was listed.
            Err(Error::UnknownSet(_)) => return Ok(None),
            params => params?,
        };
        let cells = [
            json!(set.name),
            json!(set.keys),
            json!(params.count),
            json!(params.leases.unfinished),
            json!(params.leases.set_aside),
            json!(set.ttl),
        ];
        Ok(Some(cells.map(cell)))
    };
    let sets = remote.call(server.sets())?;
    let rows: Vec<_> = remote.call(stream::iter(sets).map(row).buffered(AT_ONCE).try_collect())?;
    drop(console);

    let headings = ["NAME", "KEYS", "COUNT", "UNFINISHED", "SET ASIDE", "TTL"];
    print_table(headings, rows.into_iter().flatten().collect())
}

fn show(name: &str, common: CommonArgs) -> Outcome<()> {
    check_name(name)?;
    let (remote, console) = common.connect(WORKER_TOKEN)?;
    let server = remote.client.transport();
    let settings = remote.call(server.set(name))?;
    let params = remote.call(server.params(name))?;
    drop(console);

    // Where both have a field, the filter's present value wins over what it started from.
    let mut fields = serde_json::Map::new();
    for part in [json!(settings), json!(params)] {
        if let Value::Object(part) = part {
            fields.extend(part);
        }
    }

    let first = ["name", "keys", "count", "ttl", "unfinished", "set_aside"];
    let mut rows = Vec::from_iter(fields.into_iter().map(|(name, value)| [name, cell(value)]));
    rows.sort_by_key(|[name, _]| {
        let place = first.iter().position(|field| field == name);
        place.unwrap_or(first.len())
    });
    print_table(["FIELD", "VALUE"], rows)
}

/// Creates a set if it is missing, and says whether it was. Unlike a `PUT`, this never changes a set.
pub fn create(remote: &Remote, name: &str, change: SetChange) -> Outcome<bool> {
    check_name(name)?;
    let found = remote.call(async {
        match remote.client.transport().set(name).await {
            Err(Error::UnknownSet(_)) => Ok(None),
            found => found.map(Some),
        }
    })?;
    match found {
        None => {
            remote.call(remote.client.put_set(name, change))?;
            Ok(true)
        }
        Some(set) if change.beyond(&set) == SetChange::default() => Ok(false),
        Some(_) => Err(CommandError::new(format!(
            "the set {name:?} exists with other settings, which `firstseen sets show {name}` prints. \
             To change its ttl or its filter, send PUT /sets/{name}"
        ))),
    }
}

fn delete(name: &str, yes: bool, common: CommonArgs) -> Outcome<()> {
    let (remote, console) = common.connect(ADMIN_TOKEN)?;
    let set = remote.call(remote.client.set(name))?;
    // A set that has lost part of its data cannot be counted, and must still be deletable.
    let keys = match remote.call(set.params()) {
        Ok(params) => counted(params.count, "key"),
        Err(_) => "keys".into(),
    };
    console.confirm(
        format_args!("this deletes the set {name:?} and its {keys}"),
        yes,
    )?;
    remote.call(remote.client.delete_set(name))?;
    console.summary(format_args!("deleted the set {name:?}"));
    Ok(())
}

fn cell(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => "-".into(),
        other => other.to_string(),
    }
}
