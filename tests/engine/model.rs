//! The model runs on the embedded engine, on a real disk and on a fake one whose commits fail.

use std::time::Duration;

use firstseen::internals::engine::Engine;
use firstseen::internals::util::{Clock, Millis};

use crate::support::fake_store::FakeDisk;
use crate::support::model_run::{Subject, run, seed};
use crate::support::rig::Rig;

impl Subject for Rig {
    const IS_SHARED: bool = false;

    fn engine(&self) -> &dyn Engine {
        self.engine()
    }

    fn now(&self) -> Millis {
        self.clock.now()
    }

    fn advance(&mut self, by: Duration) {
        self.clock.advance(by);
    }

    async fn restart(&mut self, clean: bool) {
        if clean {
            self.restart().await;
        } else {
            self.crash();
        }
    }

    fn fake_disk(&self) -> Option<FakeDisk> {
        self.disk.clone()
    }
}

async fn on_both_disks(keys: &str, filter: &str) {
    run(Rig::on_fake_disk(seed()), keys, filter).await;
    run(Rig::on_real_disk(), keys, filter).await;
}

#[tokio::test]
async fn bloom() {
    on_both_disks("bytes", "bloom").await;
}

#[tokio::test]
async fn counting() {
    on_both_disks("bytes", "counting").await;
}

#[tokio::test]
async fn cuckoo() {
    on_both_disks("bytes", "cuckoo").await;
}

#[tokio::test]
async fn bitmap() {
    on_both_disks("integer", "bitmap").await;
}
