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

pub fn export(
    handle: &EmbeddedSet,
    prefix: &[u8],
    state: Option<KeyState>,
) -> Result<Chunks<Vec<u8>>> {
    let check =
        |start: &[u8]| damage::check_now(&handle.engine, [start.into()..past_prefix(start)]);
    let reader = handle.reader()?;
    if let Some(state) = state.filter(|_| prefix.is_empty()) {
        let holder = (state == KeyState::SetAside).then_some(Holder::SetAside.to_stored());
        let entries = Space::Unfinished.key(reader.set, holder.as_slice());
        check(&entries)?;
        return Ok(in_chunks(from_index(reader, &entries, state), Vec::len));
    }
    check(&schema::row_key(reader.set, prefix))?;
    let is_wanted = move |row: &StoredRow| {
        state.is_none() || state == row.place.map(|place| KeyState::of(place.holder))
    };
    let rows = reader.live_rows(prefix, prefix);
    let keys = rows.map(move |row| row.map(|(key, row)| is_wanted(&row).then_some(key)));
    Ok(in_chunks(keys.filter_map(Result::transpose), Vec::len))
}

/// The lease index spares reading the rows of finished keys, which are nearly all.
fn from_index(
    reader: SetReader,
    entries: &[u8],
    state: KeyState,
) -> impl Iterator<Item = Result<Vec<u8>>> + use<> {
    let keys = reader.snapshot.scan(entries).map(move |pair| {
        let (index_key, _) = pair?;
        let (place, key) = Place::split(&index_key)?;
        let is_wanted = KeyState::of(place.holder) == state
            && (state == KeyState::Unfinished || reader.live_row(key)?.is_some());
        Ok(is_wanted.then(|| key.to_vec()))
    });
    keys.filter_map(Result::transpose)
}

/// Each chunk has its own snapshot, as one would keep memtables and merged tables alive.
pub fn scan(handle: EmbeddedSet, prefix: &[u8]) -> Chunks<Vec<u8>> {
    let prefix = prefix.to_vec();
    let chunks = stream::try_unfold(prefix.clone(), move |from| {
        let (handle, prefix) = (handle.clone(), prefix.clone());
        let read = move |handle: &EmbeddedSet| {
            let rows = handle.reader()?.live_rows(&prefix, &from);
            let keys = take_chunk(rows.map(|row| Ok(row?.0)), Vec::len)?;
            let next = keys.last().map(|last| successor(last));
            Ok(next.map(|next| (keys, next)))
        };
        async move { handle.blocking(read).await }
    });
    chunks.boxed()
}
