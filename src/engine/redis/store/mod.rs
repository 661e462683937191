//! What this engine keeps in the store: the names of its keys, their values, and the Lua scripts
//! that change them.

pub mod codec;
pub mod layout;
pub mod scripts;
