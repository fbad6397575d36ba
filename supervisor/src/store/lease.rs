//! Which supervisors of a state are alive, as a fact that the kernel keeps.
//!
//! From its first run on, a supervisor holds the lock of an empty file in the state folder, and each
//! `run.start` names it. The lock goes when the supervisor does, however that happens.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

const PREFIX: &str = "supervisor-";

pub(super) struct Lease {
    pub id: String,
    folder: PathBuf,
    file: Mutex<Option<File>>,
}

/// Removes the file of a supervisor that has gone, and says whether it has.
fn clear(path: &Path) -> io::Result<bool> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(true),
        opened => opened?,
    };
    match file.try_lock_shared() {
        Ok(()) => {
            _ = std::fs::remove_file(path);
            Ok(true)
        }
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

impl Lease {
    pub fn new(folder: &Path) -> io::Result<Self> {
        let mut id = [0; 8];
        rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
        Ok(Self {
            id: hex::encode(id),
            folder: folder.into(),
            file: Mutex::default(),
        })
    }

    fn path_of(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{PREFIX}{id}"))
    }

    fn lock(&self) -> io::Result<File> {
        let mut options = File::options();
        options.append(true).create(true).mode(0o600);
        loop {
            let file = options.open(self.path_of(&self.id))?;
            file.lock()?;
            // Another supervisor may have cleared it away before it was locked.
            if file.metadata()?.nlink() > 0 {
                return Ok(file);
            }
        }
    }

    /// After the first time this makes no system call.
    pub fn take(&self) -> io::Result<()> {
        let mut file = self.file.lock();
        if file.is_none() {
            *file = Some(self.lock()?);
        }
        Ok(())
    }

    /// Makes the file again if someone has removed it.
    pub fn renew(&self) -> io::Result<()> {
        if let Some(file) = &mut *self.file.lock()
            && file.metadata()?.nlink() == 0
        {
            *file = self.lock()?;
        }
        Ok(())
    }

    pub fn release(&self) {
        if let Some(_held) = self.file.lock().take() {
            _ = std::fs::remove_file(self.path_of(&self.id));
        }
    }

    /// The id comes from the database, so it is not trusted to be a file's name.
    pub fn has_gone(&self, id: &str) -> io::Result<bool> {
        if id == self.id || !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(false);
        }
        clear(&self.path_of(id))
    }

    /// Removes the files that killed supervisors have left.
    pub fn clear_others(&self) -> io::Result<()> {
        for entry in self.folder.read_dir()? {
            let name = entry?.file_name();
            if let Some(id) = name.to_str().and_then(|name| name.strip_prefix(PREFIX)) {
                self.has_gone(id)?;
            }
        }
        Ok(())
    }
}
