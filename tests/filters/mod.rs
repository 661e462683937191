//! The filters, their sizing, the URL rules and `firstseen plan`.

mod growth;
mod kit;
mod plan;
mod rates;
mod rebuilds;
mod saving;
mod sizing;
mod threads;
mod urls;
