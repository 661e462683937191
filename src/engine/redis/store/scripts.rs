//! The Lua scripts. Each is put together from files in `lua/`, and has several operations.

use std::sync::LazyLock;

use crate::engine::RECEIPTS_PER_LEASE;
use crate::model::{LAPSE_REASON, MAX_LAPSES};

/// Each script is named after its last file.
#[derive(Clone, Copy)]
pub enum Script {
    Catalog,
    Keyspace,
    Leases,
    Keys,
    Work,
}

impl Script {
    /// The name under which `EVALSHA` finds the script.
    pub fn digest(self) -> &'static str {
        &DIGESTS[self as usize]
    }
}

pub fn sources() -> Vec<&'static str> {
    SOURCES.iter().map(String::as_str).collect()
}

macro_rules! script {
    ($($file:literal),*) => {
        concat!(include_str!("lua/prelude.lua"), $(include_str!($file)),*)
    };
}

/// In the order of [`Script`].
static SOURCES: LazyLock<[String; 5]> = LazyLock::new(|| {
    let constants = format!(
        "local MAX_LAPSES, LAPSE_REASON, RECEIPTS_PER_LEASE = \
         {MAX_LAPSES}, '{LAPSE_REASON}', {RECEIPTS_PER_LEASE}\n"
    );
    let scripts = [
        script!("lua/catalog.lua"),
        script!("lua/keyspace.lua"),
        script!("lua/state.lua", "lua/leases.lua"),
        script!("lua/state.lua", "lua/partition.lua", "lua/keys.lua"),
        script!("lua/state.lua", "lua/partition.lua", "lua/work.lua"),
    ];
    scripts.map(|script| constants.clone() + script)
});

static DIGESTS: LazyLock<[String; 5]> = LazyLock::new(|| {
    let digest = |source: &String| redis::Script::new(source).get_hash().to_owned();
    SOURCES.each_ref().map(digest)
});
