//! Lists a set's keys. Rows are in order of key, so a prefix costs only the keys under it.

use futures_util::{StreamExt, stream};

use crate::Result;
use crate::engine::Chunks;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::read::reader::{SetReader, in_chunks, take_chunk};
use crate::engine::embedded::schema::{self, Place, Space, StoredRow};
use crate::engine::embedded::state::damage;
use crate::lsm::keys::{past_prefix, successor};
use crate::model::{Holder, KeyState};

/// Lists keys from one snapshot. Fails at once if known damage would cut the list short.
pub fn export(
    handle: &EmbeddedSet,
    prefix: &[u8],
    state: Option<KeyState>,
) -> Result<Chunks<Vec<u8>>> {
    let reader = handle.reader()?;
    match state {
        Some(state) if prefix.is_empty() => export_from_index(handle, reader, state),
        _ => export_from_rows(handle, reader, prefix, state),
    }
}

fn export_from_rows(
    handle: &EmbeddedSet,
    reader: SetReader,
    prefix: &[u8],
    state: Option<KeyState>,
) -> Result<Chunks<Vec<u8>>> {
    check_readable(handle, &schema::row_key(reader.set, prefix))?;
    let is_wanted = move |row: &StoredRow| {
        state.is_none() || state == row.place.map(|place| KeyState::of(place.holder))
    };
    let keys = reader
        .live_rows(prefix, prefix)
        .filter_map(move |row| match row {
            Ok((key, row)) if is_wanted(&row) => Some(Ok(key)),
            Ok(_) => None,
            Err(error) => Some(Err(error)),
        });
    Ok(in_chunks(&handle.engine.streams, keys, Vec::len))
}

/// The lease index spares reading the rows of finished keys, which are nearly all.
fn export_from_index(
    handle: &EmbeddedSet,
    reader: SetReader,
    state: KeyState,
) -> Result<Chunks<Vec<u8>>> {
    let entries = if state == KeyState::SetAside {
        Space::Unfinished.key(reader.set, &[Holder::SetAside.to_stored()])
    } else {
        Space::Unfinished.key(reader.set, &[])
    };
    check_readable(handle, &entries)?;
    let keys = reader.snapshot.scan(&entries).map(move |pair| {
        let (index_key, _) = pair?;
        let (place, key) = Place::split(&index_key)?;
        if KeyState::of(place.holder) != state {
            return Ok(None);
        }
        // Of the keys in the index, only those that are set aside can expire.
        if state != KeyState::Unfinished && reader.live_row(key)?.is_none() {
            return Ok(None);
        }
        Ok(Some(key.to_vec()))
    });
    Ok(in_chunks(
        &handle.engine.streams,
        keys.filter_map(Result::transpose),
        Vec::len,
    ))
}

fn check_readable(handle: &EmbeddedSet, store_prefix: &[u8]) -> Result<()> {
    let range = store_prefix.into()..past_prefix(store_prefix);
    damage::check_now(&handle.engine, [range])
}

/// Lists keys with a new snapshot for each chunk, because a single one would keep memtables and
/// merged tables alive.
pub fn scan(handle: EmbeddedSet, prefix: &[u8]) -> Chunks<Vec<u8>> {
    let prefix = prefix.to_vec();
    let chunks = stream::try_unfold(prefix.clone(), move |from| {
        let handle = handle.clone();
        let prefix = prefix.clone();
        let read_chunk = move |handle: &EmbeddedSet| {
            let rows = handle.reader()?.live_rows(&prefix, &from);
            let keys = take_chunk(rows.map(|row| row.map(|(key, _)| key)), Vec::len)?;
            let Some(last) = keys.last() else {
                return Ok(None);
            };
            let next_from = successor(last);
            Ok(Some((keys, next_from)))
        };
        async move { handle.blocking(read_chunk).await }
    });
    chunks.boxed()
}
