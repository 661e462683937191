//! What the store's damage means for sets.

use super::engine::EngineState;
use crate::Result;
use crate::engine::embedded::schema::{PREFIX_LEN, SetId, Space};
use crate::lsm::keys::{KeyRange, overlap};
use crate::lsm::{Damage, Loss};
use crate::model::{KeyKind, SetSettings};

/// A repair gives a set that has lost its name this prefix, followed by the set's id.
pub const RECOVERED: &str = "recovered-";

/// The spaces of a set that a backup reads.
pub const BACKED_UP: [Space; 5] = [
    Space::Row,
    Space::Lease,
    Space::HolderCount,
    Space::Unfinished,
    Space::Receipt,
];

/// Copies the store's list of damage that has cost data; the store mends all other damage by
/// itself.
pub fn refresh(engine: &EngineState) {
    let mut damage = engine.store.damage();
    damage.retain(|damage| damage.loss != Loss::Nothing);
    *engine.damage.write() = damage;
}

/// Fails if damage that maintenance has seen would fail a scan of the set's rows.
pub fn check_rows(engine: &EngineState, set: SetId) -> Result<()> {
    for damage in engine.damage.read().iter() {
        if touches(damage, Space::Row, set) {
            return Err(damage.to_error());
        }
    }
    Ok(())
}

/// Fails if a scan of any of these ranges would. This asks the store, which knows of damage that
/// was met a moment ago, so a client whose stream was cut short learns the cause by asking again.
pub fn check_now(engine: &EngineState, ranges: impl IntoIterator<Item = KeyRange>) -> Result<()> {
    let known = engine.store.damage();
    for range in ranges {
        if let Some(damage) = known
            .iter()
            .find(|damage| lost_in(damage, &range).is_some())
        {
            return Err(damage.to_error());
        }
    }
    Ok(())
}

/// A line for each damaged block that may hold data of the set.
pub fn of_set(engine: &EngineState, set: SetId) -> Vec<String> {
    let mut lines = Vec::new();
    for damage in engine.damage.read().iter() {
        if Space::CONTENTS
            .iter()
            .any(|&space| touches(damage, space, set))
        {
            lines.push(format!("{}: {}", file_name(damage), damage.detail));
        }
    }
    lines
}

pub fn file_names(engine: &EngineState) -> Vec<String> {
    engine.damage.read().iter().map(file_name).collect()
}

/// What a set may have lost, for its operator. Unlike the other reports, this one quotes keys.
pub fn describe_loss(damage: &Damage, id: SetId, set: &SetSettings) -> Vec<String> {
    let mut losses = Vec::new();
    let all = Space::Row.range(id);
    if let Some(KeyRange { start, end }) = lost_in(damage, &all) {
        let key = |bound: &[u8]| show_key(&bound[PREFIX_LEN..], set.rules.kind);
        let from = if start == all.start {
            "the first".into()
        } else {
            key(&start)
        };
        let to = if end == all.end {
            "the last".into()
        } else {
            key(&end)
        };
        let changes = match damage.loss {
            Loss::Changes(_) => ", and recent removals and changes of the others there",
            _ => "",
        };
        losses.push(format!("keys from {from} to {to}{changes}"));
    }
    if touches(damage, Space::Unfinished, id) {
        losses.push("payloads and attempts of unfinished keys".into());
    }
    if touches(damage, Space::Settings, id) && touches(damage, Space::SettingsCopy, id) {
        let is_recovered = set.name == format!("{RECOVERED}{id}");
        losses.push(if is_recovered {
            "its name and settings: export its keys, and import them again".into()
        } else {
            "the last change of its settings".into()
        });
    }
    let line = |loss| format!("the set {:?} may have lost {loss}", set.name);
    losses.into_iter().map(line).collect()
}

/// Shows a bound of a range of rows, which may be a key, a prefix of one, or a key and a zero byte.
fn show_key(bound: &[u8], kind: KeyKind) -> String {
    let bound = bound.strip_suffix(&[0]).unwrap_or(bound);
    if kind == KeyKind::Integer {
        let mut bytes = [0; 8];
        let len = bound.len().min(bytes.len());
        bytes[..len].copy_from_slice(&bound[..len]);
        return u64::from_be_bytes(bytes).to_string();
    }
    format!("{:?}", String::from_utf8_lossy(bound))
}

/// Whether the damage may have cost a set any of its entries in a space.
pub fn touches(damage: &Damage, space: Space, set: SetId) -> bool {
    lost_in(damage, &space.range(set)).is_some()
}

fn lost_in(damage: &Damage, range: &KeyRange) -> Option<KeyRange> {
    match &damage.loss {
        Loss::Keys(lost) | Loss::Changes(lost) => overlap(lost, range),
        Loss::Nothing | Loss::Commits => None,
    }
}

fn file_name(damage: &Damage) -> String {
    let name = damage.file.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}
