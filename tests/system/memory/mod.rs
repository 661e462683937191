//! The real binary under a container's hard limit, with default settings. It needs Docker.
//!
//! `MEMORY_URLS=50000000 cargo test --release --test system memory::requests::urls` is the full run.

mod container;
mod dedup;
mod requests;
mod sets;

/// A URL of about 75 bytes. Neighbours share no host, as in a crawl.
fn url(number: usize) -> String {
    let mixed = (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let host = mixed >> 48;
    format!("https://www.site-{host}.example/catalog/{mixed:016x}/item?id={number}")
}

/// Runs `work` on this many threads, and gives each its number.
fn in_parallel(threads: usize, work: impl Fn(usize) + Sync) {
    std::thread::scope(|scope| {
        for number in 0..threads {
            let work = &work;
            scope.spawn(move || work(number));
        }
    });
}
