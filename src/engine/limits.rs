//! The limits on sets and leases, which both engines keep.

use std::sync::Arc;

use crate::filter::{LiveFilter, MemoryBudget};
use crate::model::sizing::Sizing;
use crate::model::{DEFAULT_SET, KeyRules, SetSettings};
use crate::util::Size;
use crate::{Error, Result};

/// The memory for all sets' `drop_params` is a base, and this much for each set that there may be.
const RULE_BYTES_PER_SET: u64 = 256;
const BASE_RULE_BYTES: u64 = 256 << 10;

/// The memory that a name in `drop_params` takes beyond its text.
const NAME_OVERHEAD: u64 = 48;

/// Fails if a new set does not fit beside the `present` ones. The set `default` always fits, because
/// a server creates it as it starts.
pub fn check_set_fits<'a>(
    new: &'a SetSettings,
    present: impl ExactSizeIterator<Item = &'a KeyRules>,
    max_sets: u64,
) -> Result<()> {
    if new.name == DEFAULT_SET {
        return Ok(());
    }
    if present.len() as u64 >= max_sets {
        return Err(Error::Conflict(format!(
            "the limit of {max_sets} sets is reached: delete some, or raise `max_sets`"
        )));
    }
    let limit = BASE_RULE_BYTES.saturating_add(max_sets.saturating_mul(RULE_BYTES_PER_SET));
    let all = present.chain([&new.rules]);
    if rule_bytes(&new.rules) > 0 && all.map(rule_bytes).sum::<u64>() > limit {
        return Err(Error::Conflict(format!(
            "the `drop_params` of all sets would pass the {} that `max_sets` allows them: use \
             fewer names, delete some sets, or raise `max_sets`",
            Size(limit)
        )));
    }
    Ok(())
}

fn rule_bytes(rules: &KeyRules) -> u64 {
    let names = rules.url.drop_params.iter();
    names.map(|name| name.len() as u64 + NAME_OVERHEAD).sum()
}

/// A new set's filter. If its size was asked for, it must fit in the budget now. Otherwise the set
/// gets as large a filter as the free memory allows. The set `default` is refused only a size that
/// could never fit.
pub fn first_filter(settings: &SetSettings, budget: &Arc<MemoryBudget>) -> Result<LiveFilter> {
    let spec = settings.filter_spec();
    let seed = settings.rules.seed;
    let refusal = match LiveFilter::new(spec, seed, budget) {
        Ok(filter) => return Ok(filter),
        Err(refusal) => refusal,
    };

    let bytes = Sizing::of(spec)?.layout.bytes;
    let may_fit_later = settings.name == DEFAULT_SET && bytes <= budget.limit();
    if settings.filter.is_sized() && !may_fit_later {
        return Err(refusal);
    }

    // A rebuild takes what memory there is, and has nothing to scan in an empty set.
    let filter = LiveFilter::incomplete(spec, seed, budget);
    if let Some(empty) = filter.begin_rebuild(0) {
        filter.finish_rebuild(empty);
    }
    Ok(filter)
}

pub fn too_many_leases(max_leases: u64) -> Error {
    Error::Overloaded(format!(
        "{max_leases} leases are open, which is all that the server's `memory` allows: release \
         some, wait for them to lapse, or raise `memory`"
    ))
}
