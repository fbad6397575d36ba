//! Notices that the state was removed, moved or replaced under a live supervisor.
//!
//! SQLite would go on writing to the files that it has open, where nobody could find the records.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use pinfold_policy::OsText;
use pinfold_protocol::api::Error;

use super::failed;

/// A path, and the file that it must lead to. SQLite holds that file open, so no other can get its
/// inode number.
pub(super) struct Place {
    path: PathBuf,
    file: (u64, u64),
}

impl Place {
    pub fn of(path: PathBuf) -> io::Result<Self> {
        let found = path.metadata()?;
        Ok(Self {
            file: (found.dev(), found.ino()),
            path,
        })
    }

    /// It costs one `stat`.
    pub fn check(&self) -> Result<(), Error> {
        let what = match self.path.metadata() {
            Ok(found) if (found.dev(), found.ino()) == self.file => return Ok(()),
            Ok(_) => "was replaced".into(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => "was removed".into(),
            Err(error) => format!("became unreachable ({error})"),
        };
        Err(failed(format_args!(
            "{} {what} while in use; restart Pinfold",
            OsText::from(&self.path)
        )))
    }
}
