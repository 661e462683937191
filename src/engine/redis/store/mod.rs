//! What this engine keeps in the store: the names of its keys, their values, the Lua scripts that
//! change them, and the client that calls those scripts.

pub mod client;
pub mod codec;
pub mod layout;
pub mod scripts;
