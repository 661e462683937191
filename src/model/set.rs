//! A named set's settings, and the rules for creating and changing them.

use serde::{Deserialize, Deserializer, Serialize};

use crate::model::sizing::{FilterKind, FilterSpec, SMALL_CAPACITY, Sizing};
use crate::model::{KeyKind, KeyRules, UrlRules};
use crate::util::{Count, Rate, Size, Span};
use crate::{Error, Result};

pub const DEFAULT_SET: &str = "default";

const MAX_SET_NAME_BYTES: usize = 64;

/// The limits on the number of names in `drop_params`, and on the length of each.
const MAX_DROP_PARAMS: usize = 256;
const MAX_DROP_PARAM_NAME_BYTES: usize = 256;

/// The limit on the names in a new set's `drop_params` together.
const MAX_DROP_PARAMS_BYTES: usize = 4096;

/// Everything that is stored about a set beside its keys. Stores and backups keep it as JSON.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SetSettings {
    pub name: String,
    pub rules: KeyRules,
    pub filter: FilterSpec,
    pub ttl: Option<Span>,
}

impl SetSettings {
    /// The filter to build. With no size it starts small, except in the set `default`.
    pub fn filter_spec(&self) -> FilterSpec {
        let mut spec = self.filter;
        if !spec.is_sized() && self.name != DEFAULT_SET {
            spec.capacity = Some(SMALL_CAPACITY);
        }
        spec
    }
}

/// A set's settings. The sizes are those that its filter starts from; `/params` has today's.
#[derive(PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "client", derive(utoipa::ToSchema))]
#[cfg_attr(feature = "client", schema(as = Set))]
pub struct SetInfo {
    pub name: String,
    pub keys: KeyKind,
    filter: FilterKind,
    capacity: Option<u64>,
    fpr: Option<f64>,
    /// The cap on the filter, in bytes.
    memory: Option<u64>,
    #[cfg_attr(feature = "client", schema(value_type = Option<String>))]
    pub ttl: Option<Span>,
    keep_fragment: bool,
    sort_query: bool,
    drop_params: Vec<String>,
}

impl From<SetSettings> for SetInfo {
    /// Leaves out the hash seed, which is a secret.
    fn from(set: SetSettings) -> Self {
        let sizing = Sizing::of(set.filter_spec()).ok();
        let default_capacity = sizing.map(|sizing| sizing.layout.capacity);
        // A bitmap's rate of 0 is not a value that a `PUT` takes.
        let target_fpr = sizing
            .map(|sizing| sizing.target_fpr)
            .filter(|&fpr| fpr > 0.0);
        Self {
            name: set.name,
            keys: set.rules.kind,
            filter: set.filter.kind,
            capacity: set.filter.capacity.or(default_capacity),
            fpr: set.filter.fpr.or(target_fpr),
            memory: set.filter.memory,
            ttl: set.ttl,
            keep_fragment: set.rules.url.keep_fragment,
            sort_query: set.rules.url.sort_query,
            drop_params: set.rules.url.drop_params,
        }
    }
}

/// The settings to give a set. A field that is `None` keeps its present value, or in a new set gets
/// its default.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetChange {
    /// What makes two keys equal; bytes by default. It is fixed for the set's life.
    pub keys: Option<KeyKind>,
    /// The kind of filter; Bloom by default, and a bitmap for integers.
    pub filter: Option<FilterKind>,
    /// How many keys the filter is sized for at first. It grows with the set.
    pub capacity: Option<Count>,
    /// The filter's false-positive rate, which affects only speed.
    pub fpr: Option<Rate>,
    /// The filter's memory, which also caps its growth. Any two of these sizes give the third.
    pub memory: Option<Size>,
    /// How long after its claim a key is forgotten. `Some(None)` takes the expiry away.
    #[serde(
        default,
        deserialize_with = "even_if_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub ttl: Option<Option<Span>>,
    /// Whether URLs that differ only in their fragment are different keys.
    pub keep_fragment: Option<bool>,
    /// Whether a URL's parameters are sorted by name.
    pub sort_query: Option<bool>,
    /// Names of query parameters to drop from URLs; `*` stands for any characters.
    pub drop_params: Option<Vec<String>>,
}

/// Tells a field that is `null` from one that is left out, for which this is not called.
fn even_if_null<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Option<Span>>, D::Error> {
    Option::deserialize(field).map(Some)
}

/// Names go into paths, metric labels and store keys, so they are kept plain.
pub fn check_name(name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if (1..=MAX_SET_NAME_BYTES).contains(&name.len())
        && name.chars().all(is_plain)
        && !name.starts_with('.')
    {
        return Ok(());
    }
    Err(Error::Invalid(
        "a set's name is 1 to 64 ASCII letters, digits, `.`, `_` and `-`, with no `.` first".into(),
    ))
}

impl SetChange {
    /// The settings of a new set.
    #[doc(hidden)]
    pub fn create(&self, name: &str) -> Result<SetSettings> {
        check_name(name)?;
        let kind = self.keys.unwrap_or_default();
        let seed = crate::util::random()?;
        let url = self.url_rules(kind, &UrlRules::default())?;
        if url.drop_params.iter().map(String::len).sum::<usize>() > MAX_DROP_PARAMS_BYTES {
            return Err(Error::Invalid(format!(
                "the names in `drop_params` may have {MAX_DROP_PARAMS_BYTES} bytes in all: let `*` \
                 stand for several, as in \"utm_*\""
            )));
        }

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

    /// Leaves out each setting that a set already shows.
    #[cfg(feature = "cli")]
    pub(crate) fn beyond(self, shown: &SetInfo) -> Self {
        use std::collections::BTreeSet;
        Self {
            keys: self.keys.filter(|&keys| keys != shown.keys),
            filter: self.filter.filter(|&filter| filter != shown.filter),
            capacity: self
                .capacity
                .filter(|count| Some(count.0) != shown.capacity),
            fpr: self.fpr.filter(|rate| Some(rate.0) != shown.fpr),
            memory: self.memory.filter(|size| Some(size.0) != shown.memory),
            ttl: self.ttl.filter(|&ttl| ttl != shown.ttl),
            keep_fragment: self
                .keep_fragment
                .filter(|&keep| keep != shown.keep_fragment),
            sort_query: self.sort_query.filter(|&sort| sort != shown.sort_query),
            drop_params: self.drop_params.filter(|names| {
                BTreeSet::from_iter(names) != BTreeSet::from_iter(&shown.drop_params)
            }),
        }
    }

    /// Bounds the memory that a change holds. Call it before the change waits anywhere.
    pub(crate) fn check_size(&self) -> Result<()> {
        let names = self.drop_params.as_deref().unwrap_or_default();
        let has_valid_length =
            |name: &String| (1..=MAX_DROP_PARAM_NAME_BYTES).contains(&name.len());
        if names.len() > MAX_DROP_PARAMS || !names.iter().all(has_valid_length) {
            return Err(Error::Invalid(
                "`drop_params` takes up to 256 names of 1 to 256 bytes, such as \"utm_*\"".into(),
            ));
        }
        Ok(())
    }

    /// The settings of an existing set after this change.
    pub(crate) fn apply(&self, set: &SetSettings) -> Result<SetSettings> {
        self.check_size()?;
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
        let drop_params = self.drop_params.as_ref().unwrap_or(&present.drop_params);
        let mut rules = UrlRules {
            version: present.version,
            keep_fragment: self.keep_fragment.unwrap_or(present.keep_fragment),
            sort_query: self.sort_query.unwrap_or(present.sort_query),
            drop_params: drop_params.clone(),
        };
        rules.drop_params.sort();
        rules.drop_params.dedup();
        if kind != KeyKind::Url && rules != *present {
            return Err(Error::Invalid(
                "`keep_fragment`, `sort_query` and `drop_params` need `keys` to be \"url\"".into(),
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
