//! What the store's damage means for sets.

use super::engine::EngineState;
use crate::Result;
use crate::engine::embedded::schema::{PREFIX_LEN, SetId, Space};
use crate::lsm::keys::{KeyRange, overlap};
use crate::lsm::{Damage, Loss};
use crate::model::{KeyKind, SetSettings};

/// With its id, the name that a repair gives a set that has lost its own.
pub const RECOVERED: &str = "recovered-";

/// The spaces of a set that a backup reads.
pub const BACKED_UP: [Space; 5] = [
    Space::Row,
    Space::Lease,
    Space::HolderCount,
    Space::Unfinished,
    Space::Receipt,
];

/// Takes in the store's damaged blocks; it mends all other damage by itself. Once a block reads well
/// again, the keys that reclaims and refills passed over get their turn.
pub fn refresh(engine: &EngineState) {
    let mut damage = engine.store.damage();
    damage.retain(|damage| damage.loss != Loss::Nothing);
    let before = std::mem::replace(&mut *engine.damage.write(), damage.clone());
    if before.iter().any(|old| !damage.contains(old)) {
        for set in engine.all_sets() {
            let mut queue = set.queue.blocking_lock();
            queue.reset_heads();
            set.holders.lock().release_orphans();
        }
    }
}

/// Fails if a scan of the set's rows is known to.
pub fn check_rows(engine: &EngineState, set: SetId) -> Result<()> {
    let damage = engine.damage.read();
    let found = damage
        .iter()
        .find(|damage| lost_in(damage, Space::Row, set).is_some());
    found.map_or(Ok(()), |damage| Err(damage.to_error()))
}

/// Fails if a scan of any of these ranges would. It knows of damage that was met a moment ago, so a
/// client whose stream was cut short learns the cause by asking again.
pub fn check_now(engine: &EngineState, ranges: impl IntoIterator<Item = KeyRange>) -> Result<()> {
    let damage = engine.store.damage();
    let lost_in = |range| damage.iter().find(|damage| lost(damage, &range).is_some());
    let found = ranges.into_iter().find_map(lost_in);
    found.map_or(Ok(()), |damage| Err(damage.to_error()))
}

/// A line for each damaged block that may hold data of the set.
pub fn of_set(engine: &EngineState, set: SetId) -> Vec<String> {
    let damage = engine.damage.read();
    let touches = |damage: &&Damage| {
        (Space::CONTENTS.iter()).any(|&space| lost_in(damage, space, set).is_some())
    };
    let line = |damage: &Damage| format!("{}: {}", file_name(damage), damage.detail);
    damage.iter().filter(touches).map(line).collect()
}

pub fn file_names(engine: &EngineState) -> Vec<String> {
    engine.damage.read().iter().map(file_name).collect()
}

/// What a set may have lost, for its operator. Unlike the rest, this quotes keys.
pub fn describe_loss(damage: &Damage, id: SetId, set: &SetSettings) -> Vec<String> {
    let mut losses = Vec::new();
    if let Some(KeyRange { start, end }) = lost_in(damage, Space::Row, id) {
        let all = Space::Row.range(id);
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
    if lost_in(damage, Space::Unfinished, id).is_some() {
        losses.push("payloads and attempts of unfinished keys".into());
    }
    let copies = [Space::Settings, Space::SettingsCopy];
    if copies
        .iter()
        .all(|&space| lost_in(damage, space, id).is_some())
    {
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

fn show_key(bound: &[u8], kind: KeyKind) -> String {
    let bound = bound.strip_suffix(&[0]).unwrap_or(bound);
    if kind == KeyKind::Integer {
        let byte = |at| u64::from(bound.get(at).copied().unwrap_or(0));
        return (0..8)
            .fold(0, |number, at| number << 8 | byte(at))
            .to_string();
    }
    format!("{:?}", String::from_utf8_lossy(bound))
}

pub fn lost_in(damage: &Damage, space: Space, set: SetId) -> Option<KeyRange> {
    lost(damage, &space.range(set))
}

fn lost(damage: &Damage, range: &KeyRange) -> Option<KeyRange> {
    match &damage.loss {
        Loss::Keys(lost) | Loss::Changes(lost) => overlap(lost, range),
        Loss::Nothing | Loss::Commits => None,
    }
}

fn file_name(damage: &Damage) -> String {
    let name = damage.file.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}
