//! What a supervisor does by the clock.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::Supervisor;

/// Short enough that a power cut loses at most a second.
const TICK: Duration = Duration::from_millis(500);
/// How long the patrol waits for one cell. A slower visit goes on without it.
const VISIT: Duration = Duration::from_millis(50);
const TICKS_TO_A_CHECKPOINT: u64 = 20;
const TICKS_TO_A_PRUNING: u64 = 120;

impl Supervisor {
    pub(crate) async fn keep_up(self: Arc<Self>) {
        tokio::spawn(self.clone().patrol());
        let (mut others, mut was_failing) = (None, false);
        for tick in 1.. {
            tokio::time::sleep(TICK).await;
            let supervisor = self.clone();
            let kept = tokio::task::spawn_blocking(move || supervisor.keep_trail(tick)).await;
            if let (Ok(Err(error)), false) = (&kept, was_failing) {
                tracing::error!(error = format!("{error:#}"), "cannot keep the trail");
            }
            was_failing = !matches!(kept, Ok(Ok(())));
            self.pool.expire();
            let version = self.store.others_version().ok();
            if std::mem::replace(&mut others, version) != version {
                for space in self.pool.spaces() {
                    self.changed(space).await;
                }
            }
        }
    }

    /// Apart from the rest, as a user's file system may be slow.
    async fn patrol(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TICK).await;
            for cell in self.pool.busy() {
                let visit = move || cell.upgrade().map(|cell| cell.hide_new_secrets());
                _ = tokio::time::timeout(VISIT, tokio::task::spawn_blocking(visit)).await;
            }
        }
    }

    fn keep_trail(&self, tick: u64) -> Result<()> {
        self.store.sync(self.lifetime)?;
        if tick.is_multiple_of(TICKS_TO_A_CHECKPOINT) {
            self.checkpoint()?;
        }
        if tick % TICKS_TO_A_PRUNING == 1 {
            self.prune()
        } else {
            Ok(())
        }
    }

    fn prune(&self) -> Result<()> {
        self.settings()
            .policy
            .audit
            .retention
            .map_or(Ok(()), |keep| self.store.prune(keep.0))
    }

    fn checkpoint(&self) -> Result<()> {
        if let Some(head) = self.store.checkpoint(self.lifetime)? {
            tracing::info!(head, "signed the trail");
        }
        Ok(())
    }

    /// Leaves the trail pruned, signed and on the disk.
    pub(crate) fn close_trail(&self) -> Result<()> {
        let pruned = self.prune();
        let signed = self.checkpoint();
        self.store.close();
        signed.and(pruned)
    }
}
