//! Where settings are written, beside the flags: the environment and the TOML file.

use std::collections::BTreeMap;
use std::env::{self, VarError};
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use encoding_rs_io::DecodeReaderBytes;
use toml::{Table, Value};

use crate::model::SetChange;
use crate::{Error, Result};

const MAX_FILE_BYTES: u64 = 4 << 20;

pub enum SettingSource {
    Environment,
    File { path: PathBuf, table: Table },
}

/// The environment variable of a setting.
pub fn variable(name: &str) -> String {
    format!("FIRSTSEEN_{}", name.to_ascii_uppercase())
}

/// A small text file, in UTF-8 or in what its byte-order mark says.
pub fn read_text(path: &Path) -> io::Result<String> {
    let file = DecodeReaderBytes::new(File::open(path)?);
    let text = io::read_to_string(file.take(MAX_FILE_BYTES + 1))?;
    match text.len() as u64 {
        0..=MAX_FILE_BYTES => Ok(text),
        _ => Err(io::Error::other("it is larger than 4 MiB")),
    }
}

impl SettingSource {
    /// Reads a file, and takes its `[sets.NAME]` tables apart from its settings.
    pub fn file(path: &Path, names: &[&str]) -> Result<(Self, BTreeMap<String, SetChange>)> {
        let invalid = |why: String| Error::Invalid(format!("{}: {why}", path.display()));
        let text = read_text(path).map_err(|e| invalid(format!("cannot read the file: {e}")))?;
        let mut table: Table = text.parse().map_err(|e| invalid(syntax_error(&text, e)))?;
        let sets = table.remove("sets").unwrap_or(Table::new().into());
        let sets = serde_path_to_error::deserialize(sets).map_err(|e| {
            let field = e.path().iter().map(|part| format!(".{part}"));
            let field: String = field.collect();
            invalid(format!("`sets{field}`: {}", e.inner().message()))
        })?;
        match table.keys().find(|key| !names.contains(&key.as_str())) {
            Some(key) if key == "worker_token" || key == "admin_token" => Err(invalid(format!(
                "`{key}` does not belong in this file: set `{key}_file` or {}",
                variable(key)
            ))),
            Some(key) => Err(invalid(format!(
                "`{key}` is not a setting: the settings are {}, and [sets.NAME] tables",
                names.join(", ")
            ))),
            None => {
                let path = path.to_owned();
                Ok((Self::File { path, table }, sets))
            }
        }
    }

    /// An empty variable counts as unset, which is how Compose passes on one that it lacks.
    pub fn get<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let invalid = |why: &dyn Display| Error::Invalid(format!("{}: {why}", self.place(name)));
        let text = match self {
            Self::Environment => match env::var(variable(name)) {
                Ok(text) => Some(text).filter(|text| !text.is_empty()),
                Err(VarError::NotPresent) => None,
                Err(VarError::NotUnicode(_)) => return Err(invalid(&"the value is not UTF-8")),
            },
            Self::File { table, .. } => match table.get(name).map(as_text) {
                Some(None) => return Err(invalid(&"expected a value, not a table or a date")),
                text => text.flatten(),
            },
        };
        text.map(|text| text.parse().map_err(|why| invalid(&why)))
            .transpose()
    }

    fn place(&self, name: &str) -> String {
        match self {
            Self::Environment => format!("`{name}` in {}", variable(name)),
            Self::File { path, .. } => format!("{}: `{name}`", path.display()),
        }
    }
}

fn as_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Integer(number) => Some(number.to_string()),
        Value::Float(number) => Some(number.to_string()),
        Value::Boolean(switch) => Some(switch.to_string()),
        Value::Array(items) => {
            let texts: Option<Vec<_>> = items.iter().map(as_text).collect();
            texts.map(|texts| texts.join(","))
        }
        Value::Datetime(_) | Value::Table(_) => None,
    }
}

/// Names the line and its key but not its value, which may hold a password.
fn syntax_error(text: &str, error: toml::de::Error) -> String {
    let before = error.span().and_then(|span| text.get(..span.start));
    let line = before.unwrap_or_default().matches('\n').count();
    let key = text.lines().nth(line).and_then(|line| line.split_once('='));
    let key = key.map(|(key, _)| key.trim());
    let key = key.filter(|key| {
        key.chars()
            .all(|c| c.is_alphanumeric() || "_-.".contains(c))
    });
    let key = key.map(|key| format!(", `{key}`")).unwrap_or_default();
    format!("line {}{key}: {}", line + 1, error.message())
}

pub fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(message.into()))
}
