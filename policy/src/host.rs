//! What the projection knows of a host. The supervisor supplies it; tests supply a model.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::OsText;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Platform {
    pub kernel: String,
    pub landlock_abi: u8,
    pub pinfold: String,
}

/// The variables that move a credential store, a cache or an install tree.
pub const PLACE_VARIABLES: [&str; 12] = [
    "HOME",
    "XDG_CONFIG_HOME",
    "XDG_CACHE_HOME",
    "XDG_STATE_HOME",
    "CARGO_HOME",
    "GNUPGHOME",
    "GH_CONFIG_DIR",
    "DOCKER_CONFIG",
    "KUBECONFIG",
    "AWS_SHARED_CREDENTIALS_FILE",
    "SSH_AUTH_SOCK",
    "VIRTUAL_ENV",
];

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Host {
    pub platform: Platform,
    pub user: Identity,
    /// The home folder in the user's account.
    pub account_home: Option<PathBuf>,
    /// The caller's values of [`PLACE_VARIABLES`].
    pub places: BTreeMap<&'static str, OsText>,
    /// Pinfold's state folder and socket.
    pub own_paths: Vec<PathBuf>,
    pub policy_file: Option<PathBuf>,
}

/// What is at a path. The last component is not followed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Entry {
    Absent,
    /// The caller cannot look.
    Denied,
    Folder,
    File,
    Socket,
    Device,
    Link(PathBuf),
}

pub const LONGEST_READ: usize = 4 << 20;

/// The file system, as the caller sees it. Paths are absolute, with no link among their folders.
pub trait Files {
    fn entry(&self, path: &Path) -> Entry;
    /// At most `most` names in a folder, sorted, or `None` if it cannot be listed.
    fn list(&self, folder: &Path, most: usize) -> Option<Vec<OsString>>;
    /// The names of all the links in a folder, sorted, or `None` if it cannot be listed.
    fn links(&self, folder: &Path) -> Option<Vec<OsString>> {
        let mut names = self.list(folder, usize::MAX)?;
        names.retain(|name| matches!(self.entry(&folder.join(name)), Entry::Link(_)));
        Some(names)
    }
    /// The first [`LONGEST_READ`] bytes of a regular file, or `None` if it cannot be read.
    fn read(&self, file: &Path) -> Option<Vec<u8>>;
}

/// Where a path leads.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Resolved {
    pub path: PathBuf,
    /// Never a link.
    pub entry: Entry,
    /// Each link on the way, with its text.
    pub links: Vec<(PathBuf, PathBuf)>,
}

impl Resolved {
    pub fn exists(&self) -> bool {
        !matches!(self.entry, Entry::Absent | Entry::Denied)
    }
}

/// Follows an absolute path as the kernel would, and goes on by name past what is missing.
pub fn resolve(files: &dyn Files, path: &Path) -> Resolved {
    const MAX_LINKS: usize = 40;
    let mut found = Resolved {
        path: "/".into(),
        entry: Entry::Folder,
        links: Vec::new(),
    };
    let mut rest = path.to_path_buf();
    'restart: loop {
        let mut parts = rest.components();
        while let Some(part) = parts.next() {
            match part {
                Component::RootDir => found.path = "/".into(),
                Component::ParentDir => _ = found.path.pop(),
                Component::Normal(name) => {
                    found.path.push(name);
                    match std::mem::replace(&mut found.entry, Entry::Absent) {
                        Entry::Folder => found.entry = files.entry(&found.path),
                        Entry::Denied => found.entry = Entry::Denied,
                        _ => {}
                    }
                }
                _ => {}
            }
            if let Entry::Link(target) = found.entry.clone() {
                if found.links.len() == MAX_LINKS {
                    found.entry = Entry::Absent;
                    return found;
                }
                found.links.push((found.path.clone(), target.clone()));
                found.path.pop();
                found.entry = Entry::Folder;
                rest = target.join(parts.as_path());
                continue 'restart;
            }
        }
        return found;
    }
}
