//! The cells that spaces keep between runs.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use pinfold_policy::SpaceTerms;
use pinfold_protocol::api::Error;
use tokio::sync::OnceCell;

use super::process::Spare;
use super::{Cell, Commission};
use crate::quota::{Quota, Share};
use crate::store::StoredSpace;

/// How long a cell with no run and no process is kept.
const IDLE_EXPIRY: Duration = Duration::from_secs(30 * 60);

/// Runs that arrive together wait for the same cell.
type Slot = Arc<OnceCell<Arc<Cell>>>;

#[derive(Default)]
struct Kept {
    /// By the surveys' cell key.
    slots: HashMap<String, Slot>,
    /// Cells that take no new run, and end with their last.
    retired: Vec<Weak<Cell>>,
    /// The space as it was when these cells were made.
    made_for: Option<(SpaceTerms, u64)>,
}

#[derive(Default)]
pub struct Pool {
    by_space: Mutex<HashMap<i64, Kept>>,
    /// The cells of runs that have no space.
    fresh: Mutex<Vec<Weak<Cell>>>,
    quota: Quota,
    pub spare: Spare,
}

impl Pool {
    /// The space's cell for this posture, or without a space a fresh one.
    pub async fn cell(&self, order: &Commission<'_>) -> Result<Arc<Cell>, Error> {
        let Some(space) = order.space else {
            let cell = Arc::new(Cell::launch(order, self.share(order)?).await?);
            cell.prepare(order.survey).await?;
            let mut fresh = self.fresh.lock();
            fresh.retain(|cell| cell.strong_count() > 0);
            fresh.push(Arc::downgrade(&cell));
            return Ok(cell);
        };
        self.follow(space).await;
        let key = &order.survey.cell_key;
        let slot = {
            let mut by_space = self.by_space.lock();
            let slots = &mut by_space.entry(space.id).or_default().slots;
            match slots
                .get(key)
                .filter(|slot| slot.get().is_none_or(|cell| cell.is_alive()))
            {
                Some(slot) => slot.clone(),
                None => slots
                    .entry(key.clone())
                    .insert_entry(Slot::default())
                    .get()
                    .clone(),
            }
        };
        let launch =
            || async { Ok::<_, Error>(Arc::new(Cell::launch(order, self.share(order)?).await?)) };
        let cell = slot.get_or_try_init(launch).await?.clone();
        cell.prepare(order.survey).await?;
        Ok(cell)
    }

    /// Ends what a change to the stored space has outdated.
    pub async fn follow(&self, space: &StoredSpace) {
        let (terms, stops) = (space.definition.terms, space.definition.stops);
        let before = self
            .by_space
            .lock()
            .entry(space.id)
            .or_default()
            .made_for
            .replace((terms, stops));
        match before {
            Some((_, then)) if then != stops => self.stop(Some(space.id)).await,
            Some((then, _)) if then != terms => self.retire(Some(space.id)).await,
            _ => {}
        }
    }

    pub fn spaces(&self) -> Vec<i64> {
        self.by_space.lock().keys().copied().collect()
    }

    /// At the quota, the user's longest idle cell makes room.
    fn share(&self, order: &Commission) -> Result<Share, Error> {
        let (uid, most) = (
            order.survey.posture.user.uid,
            order.supervisor.settings().policy.per_user.cells,
        );
        self.quota.take(uid, most, "cells").or_else(|_| {
            let idle =
                |cell: &Arc<Cell>| cell.idle_since().filter(|_| cell.ledger.subject.uid == uid);
            let oldest = self
                .by_space
                .lock()
                .values()
                .flat_map(|kept| kept.slots.values())
                .filter_map(|slot| idle(slot.get()?))
                .min();
            self.retain(|cell| oldest.is_none() || idle(cell) != oldest);
            self.quota.take(uid, most, "cells")
        })
    }

    fn retain(&self, keep: impl Fn(&Arc<Cell>) -> bool) {
        self.by_space.lock().retain(|_, kept| {
            kept.slots
                .retain(|_, slot| slot.get().map_or(Arc::strong_count(slot) > 1, &keep));
            kept.retired.retain(|cell| cell.strong_count() > 0);
            !kept.slots.is_empty() || !kept.retired.is_empty()
        });
    }

    pub fn expire(&self) {
        self.retain(|cell| {
            cell.ledger.turn_page(Duration::from_secs(60));
            cell.is_alive()
                && cell
                    .idle_since()
                    .is_none_or(|since| since.elapsed() < IDLE_EXPIRY)
        });
    }

    /// The cells in which a tool may be running.
    pub fn busy(&self) -> Vec<Weak<Cell>> {
        let mut cells = self.fresh.lock().clone();
        for kept in self.by_space.lock().values() {
            let in_use = kept
                .slots
                .values()
                .filter_map(|slot| slot.get())
                .filter(|cell| cell.idle_since().is_none());
            cells.extend(
                in_use
                    .map(Arc::downgrade)
                    .chain(kept.retired.iter().cloned()),
            );
        }
        cells
    }

    pub fn count(&self, space: i64) -> usize {
        let alive = |kept: &Kept| {
            kept.slots
                .values()
                .filter(|slot| slot.get().is_some_and(|cell| cell.is_alive()))
                .count()
        };
        self.by_space.lock().get(&space).map_or(0, alive)
    }

    /// Takes the cells of one space, or of all, out of use.
    fn take(&self, space: Option<i64>) -> Vec<Arc<Cell>> {
        let mut taken = Vec::new();
        for (_, kept) in self
            .by_space
            .lock()
            .iter_mut()
            .filter(|(id, _)| space.is_none_or(|space| space == **id))
        {
            let cells: Vec<_> = kept
                .slots
                .drain()
                .filter_map(|(_, slot)| slot.get().cloned())
                .collect();
            taken.extend(kept.retired.iter().filter_map(Weak::upgrade));
            kept.retired.extend(cells.iter().map(Arc::downgrade));
            taken.extend(cells);
        }
        taken
    }

    /// Ends what earlier runs left behind. Runs in progress finish.
    pub async fn retire(&self, space: Option<i64>) {
        for cell in self.take(space) {
            cell.retire().await;
        }
    }

    /// Ends runs in progress too.
    pub async fn stop(&self, space: Option<i64>) {
        let mut cells = self.take(space);
        if space.is_none() {
            cells.extend(self.fresh.lock().iter().filter_map(Weak::upgrade));
        }
        cells.iter().for_each(|cell| cell.kill());
        for cell in cells {
            cell.end().await;
        }
    }
}
