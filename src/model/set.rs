//! A named set's settings, and the rules for creating and changing them.

use serde::{Deserialize, Deserializer, Serialize};

use crate::filter::{FilterKind, FilterSpec};
use crate::model::key::{KeyKind, KeyRules, UrlRules};
use crate::util::units::{Count, Rate, Size, Span};
use crate::{Error, Result};

pub const DEFAULT_SET: &str = "default";

/// Everything that is stored about a set beside its keys. Stores and backups keep it as JSON.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SetSettings {
    pub name: String,
    pub rules: KeyRules,
    pub filter: FilterSpec,
    pub ttl: Option<Span>,
}

/// The body of `PUT /sets/{name}`, or a table of the configuration file. An omitted field keeps
/// its present value.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetChange {
    pub keys: Option<KeyKind>,
    pub filter: Option<FilterKind>,
    pub capacity: Option<Count>,
    pub fpr: Option<Rate>,
    pub memory: Option<Size>,
    /// `null` takes the expiry away.
    #[serde(default, deserialize_with = "present")]
    pub ttl: Option<Option<Span>>,
    pub keep_fragment: Option<bool>,
    pub sort_query: Option<bool>,
    pub drop_params: Option<Vec<String>>,
}

fn present<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Option<Span>>, D::Error> {
    Option::deserialize(field).map(Some)
}

/// Names go into paths, metric labels and store keys, so they are kept plain.
pub fn check_name(name: &str) -> Result<()> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if (1..=64).contains(&name.len()) && name.chars().all(plain) && !name.starts_with('.') {
        return Ok(());
    }
    Err(Error::Invalid(
        "a set's name is 1 to 64 ASCII letters, digits, `.`, `_` and `-`, with no `.` first".into(),
    ))
}

impl SetChange {
    /// The settings of a new set.
    pub fn create(&self, name: &str) -> Result<SetSettings> {
        check_name(name)?;
        let kind = self.keys.unwrap_or_default();
        let seed = getrandom::u64()
            .map_err(|e| Error::Unavailable(format!("the system gave no random seed: {e}")))?;
        let url = self.url_rules(kind, &UrlRules::default())?;
        let mut filter = FilterSpec::default();
        if kind == KeyKind::Integer {
            filter.kind = FilterKind::Bitmap;
        }
        self.apply(&SetSettings {
            name: name.to_owned(),
            rules: KeyRules { kind, url, seed },
            filter,
            ttl: None,
        })
    }

    /// The settings of an existing set after this change.
    pub fn apply(&self, set: &SetSettings) -> Result<SetSettings> {
        let kind = self.keys.unwrap_or(set.rules.kind);
        if kind != set.rules.kind || self.url_rules(kind, &set.rules.url)? != set.rules.url {
            return Err(Error::Conflict(format!(
                "`keys`, `keep_fragment`, `sort_query` and `drop_params` decide which keys of the \
                 set {:?} are equal and cannot change: create another set, or delete this one first",
                set.name
            )));
        }
        let filter = self.filter_spec(set.filter);
        if filter.kind == FilterKind::Bitmap && kind != KeyKind::Integer {
            return Err(Error::Invalid(
                "`filter` can be \"bitmap\" only where `keys` is \"integer\"".into(),
            ));
        }
        let ttl = self.ttl.unwrap_or(set.ttl);
        Ok(SetSettings {
            filter,
            ttl,
            ..set.clone()
        })
    }

    fn filter_spec(&self, present: FilterSpec) -> FilterSpec {
        let asked = FilterSpec {
            kind: self.filter.unwrap_or(present.kind),
            capacity: self.capacity.map(|count| count.0),
            fpr: self.fpr.map(|rate| rate.0),
            memory: self.memory.map(|size| size.0),
        };
        // Two sizes give the third, so they replace all three.
        let given = [
            asked.capacity.is_some(),
            asked.fpr.is_some(),
            asked.memory.is_some(),
        ];
        if given.iter().filter(|&&given| given).count() >= 2 {
            return asked;
        }
        FilterSpec {
            capacity: asked.capacity.or(present.capacity),
            fpr: asked.fpr.or(present.fpr),
            memory: asked.memory.or(present.memory),
            ..asked
        }
    }

    fn url_rules(&self, kind: KeyKind, present: &UrlRules) -> Result<UrlRules> {
        let mut rules = UrlRules {
            version: present.version,
            keep_fragment: self.keep_fragment.unwrap_or(present.keep_fragment),
            sort_query: self.sort_query.unwrap_or(present.sort_query),
            drop_params: (self.drop_params.as_ref())
                .unwrap_or(&present.drop_params)
                .clone(),
        };
        rules.drop_params.sort();
        rules.drop_params.dedup();
        if kind != KeyKind::Url && rules != *present {
            return Err(Error::Invalid(
                "`keep_fragment`, `sort_query` and `drop_params` need `keys` to be \"url\"".into(),
            ));
        }
        if rules.drop_params.len() > 256
            || rules
                .drop_params
                .iter()
                .any(|p| !(1..=256).contains(&p.len()))
        {
            return Err(Error::Invalid(
                "`drop_params` takes up to 256 names of 1 to 256 bytes, such as \"utm_*\"".into(),
            ));
        }
        Ok(rules)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(json: &str) -> SetChange {
        serde_json::from_str(json).unwrap()
    }

    #[test]
    fn omitted_fields_are_kept_and_null_clears_the_ttl() {
        let first = change(r#"{"keys":"url","sort_query":true,"ttl":"1d","capacity":"1k"}"#);
        let set = first.create("pages").unwrap();
        assert_eq!(first.apply(&set).unwrap(), set);
        assert_eq!(change("{}").apply(&set).unwrap(), set);
        assert_eq!(change(r#"{"ttl":null}"#).apply(&set).unwrap().ttl, None);
    }

    #[test]
    fn two_sizes_replace_all_three() {
        let set = change(r#"{"capacity":10,"memory":"1MB"}"#)
            .create("a")
            .unwrap();
        let filter = change(r#"{"capacity":20,"fpr":0.1}"#)
            .apply(&set)
            .unwrap()
            .filter;
        assert_eq!((filter.capacity, filter.memory), (Some(20), None));
    }

    #[test]
    fn which_keys_are_equal_cannot_change() {
        let set = change(r#"{"keys":"url"}"#).create("a").unwrap();
        for json in [r#"{"keys":"bytes"}"#, r#"{"drop_params":["a"]}"#] {
            assert!(matches!(change(json).apply(&set), Err(Error::Conflict(_))));
        }
    }

    #[test]
    fn options_of_another_key_kind_are_refused() {
        for json in [r#"{"filter":"bitmap"}"#, r#"{"sort_query":true}"#] {
            assert!(matches!(change(json).create("a"), Err(Error::Invalid(_))));
        }
    }
}
