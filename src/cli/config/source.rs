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
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is larger than 4 MiB"));
    }
    Ok(text)
}

/// The TOML file, with its `[sets.NAME]` tables apart from its settings.
pub struct ConfigFile {
    pub settings: SettingSource,
    pub sets: BTreeMap<String, SetChange>,
}

impl ConfigFile {
    /// `names` are the settings that the file may hold.
    pub fn read(path: &Path, names: &[&str]) -> Result<Self> {
        let invalid = |why: String| Error::Invalid(format!("{}: {why}", path.display()));
        let text = read_text(path).map_err(|e| invalid(format!("cannot read the file: {e}")))?;
        let mut table: Table = text.parse().map_err(|e| invalid(syntax_error(&text, e)))?;

        let sets = table.remove("sets").unwrap_or(Table::new().into());
        let sets = serde_path_to_error::deserialize(sets).map_err(|e| {
            let field: String = e.path().iter().map(|part| format!(".{part}")).collect();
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
                let settings = SettingSource::File { path, table };
                Ok(Self { settings, sets })
            }
        }
    }
}

impl SettingSource {
    /// An empty variable counts as unset, which is how Compose passes on one that it lacks.
    pub fn get<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let invalid = |why: &dyn Display| Error::Invalid(format!("{}: {why}", self.place(name)));
        let text = match self {
            Self::Environment => match env::var(variable(name)) {
                Ok(text) if text.is_empty() => return Ok(None),
                Ok(text) => text,
                Err(VarError::NotPresent) => return Ok(None),
                Err(VarError::NotUnicode(_)) => return Err(invalid(&"the value is not UTF-8")),
            },
            Self::File { table, .. } => {
                let Some(value) = table.get(name) else {
                    return Ok(None);
                };
                as_text(value).ok_or_else(|| invalid(&"expected a value, not a table or a date"))?
            }
        };
        let value = text.parse().map_err(|why| invalid(&why))?;
        Ok(Some(value))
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
    let index = before.unwrap_or_default().matches('\n').count();
    let number = index + 1;
    match text.lines().nth(index).and_then(key_of_line) {
        Some(key) => format!("line {number}, `{key}`: {}", error.message()),
        None => format!("line {number}: {}", error.message()),
    }
}

/// What stands before the line's `=`, if that looks like a key.
fn key_of_line(line: &str) -> Option<&str> {
    let (key, _value) = line.split_once('=')?;
    let key = key.trim();
    let is_plain = key
        .chars()
        .all(|c| c.is_alphanumeric() || "_-.".contains(c));
    if is_plain { Some(key) } else { None }
}

pub fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(message.into()))
}
