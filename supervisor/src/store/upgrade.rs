//! The part of the migration from state 1 that must wait for that release's supervisors to end.
//!
//! One that was running during the migration goes on writing. It holds no lease, and
//! takes a posture that it has stored once to be there for good. None can open the state anew.

use std::fs::File;
use std::io;
use std::path::Path;

use parking_lot::Mutex;
use pinfold_protocol::api::Error;
use rustix::process::{Flock, FlockType, fcntl_getlk};

use super::{DATABASE, Store, failed};

/// The database as a plain file. Closing it drops SQLite's locks, so it must outlive the connections.
#[derive(Default)]
pub(super) struct Sharing(Mutex<Option<File>>);

impl Sharing {
    /// Whether another process has the database open, for which SQLite holds a lock on it.
    fn is_shared(&self, database: &Path) -> io::Result<bool> {
        let mut opened = self.0.lock();
        let file = match &*opened {
            Some(file) => file,
            None => opened.insert(File::open(database)?),
        };
        Ok(fcntl_getlk(file, &Flock::from(FlockType::WriteLock))?.is_some())
    }
}

impl Store {
    /// True from the migration until a supervisor finds itself alone with the database.
    pub(super) fn may_share_with_state_1(&self) -> Result<bool, Error> {
        let marked = "SELECT 1 FROM meta WHERE key = 'from_state_1'";
        if !self.read(|db| db.prepare_cached(marked)?.exists([]))? {
            return Ok(false);
        }
        let database = self.folder.join(DATABASE);
        if self.sharing.is_shared(&database).map_err(failed)? {
            return Ok(true);
        }
        // That release's retention left postures behind.
        self.write(|change| {
            change.db.execute_batch(
                "DELETE FROM postures WHERE digest NOT IN (SELECT posture FROM events WHERE posture IS NOT NULL);
                 DELETE FROM meta WHERE key = 'from_state_1'",
            )
        })?;
        Ok(false)
    }
}
