//! Finds a worktree's git directories. All that is read here was open to a tool, so is not trusted.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::host::{Entry, Files, resolve};

/// Past this many linked worktrees, or submodules, their folder is guarded as a whole.
const MOST_LINKED: usize = 24;
const MOST_SUBMODULES: usize = 128;
/// Config files that one repository may have, with those that they include.
pub(super) const MOST_CONFIGS: usize = 256;

pub(super) struct Repository {
    /// This worktree's own `HEAD` and index.
    pub git_dir: PathBuf,
    /// Objects, refs, config and hooks.
    pub common_dir: PathBuf,
}

/// The members of a folder of git directories.
pub(super) enum Members {
    Each(Vec<PathBuf>),
    TooMany,
}

impl Repository {
    /// The repository of `worktree`. One that lies elsewhere counts only if it points back.
    pub fn find(files: &dyn Files, worktree: &Path) -> Option<Self> {
        let dot_git = resolve(files, &worktree.join(".git"));
        let git_dir = match dot_git.entry {
            Entry::Folder => dot_git.path.clone(),
            Entry::File => {
                let text = files.read(&dot_git.path)?;
                resolve(
                    files,
                    &worktree.join(path_in(text.strip_prefix(b"gitdir:")?)),
                )
                .path
            }
            _ => return None,
        };
        if git_dir.starts_with(worktree) {
            return Some(Self {
                common_dir: git_dir.clone(),
                git_dir,
            });
        }
        // A tool that had the folder above as its worktree could have written both pointers.
        let is_git_dir = |folder: &Path| {
            files.entry(&folder.join("HEAD")) != Entry::Absent
                && files.entry(&folder.join(".git")) == Entry::Absent
        };
        if worktree_of(files, &git_dir).is_some_and(|named| named == worktree)
            && is_git_dir(&git_dir)
        {
            return Some(Self {
                common_dir: git_dir.clone(),
                git_dir,
            });
        }
        let common_dir = git_dir
            .parent()
            .filter(|parent| parent.ends_with("worktrees"))?
            .parent()?
            .to_path_buf();
        let points_back = checkout_of(files, &git_dir)? == worktree;
        (points_back && is_git_dir(&common_dir)).then_some(Self {
            git_dir,
            common_dir,
        })
    }

    /// The git directories of linked worktrees.
    pub fn linked(&self, files: &dyn Files) -> Members {
        let folder = self.common_dir.join("worktrees");
        subfolders(files, &folder, MOST_LINKED).map_or(Members::TooMany, Members::Each)
    }
}

/// The git directories of submodules, at any depth.
pub(super) fn submodules(files: &dyn Files, of: &Path) -> Members {
    let (mut found, mut queue) = (Vec::new(), vec![of.join("modules")]);
    for _ in 0..4 * MOST_SUBMODULES {
        let Some(folder) = queue.pop() else {
            return Members::Each(found);
        };
        let Some(inside) = subfolders(files, &folder, MOST_SUBMODULES) else {
            break;
        };
        for path in inside {
            if matches!(
                files.entry(&path.join("config")),
                Entry::Absent | Entry::Folder
            ) {
                queue.push(path);
            } else {
                queue.push(path.join("modules"));
                found.push(path);
            }
        }
        if found.len() > MOST_SUBMODULES {
            break;
        }
    }
    Members::TooMany
}

/// `None` if the folder is too full, or cannot be listed.
fn subfolders(files: &dyn Files, folder: &Path, most: usize) -> Option<Vec<PathBuf>> {
    match files.entry(folder) {
        Entry::Folder => {}
        Entry::Absent => return Some(Vec::new()),
        _ => return None,
    }
    let names = files
        .list(folder, most + 1)
        .filter(|names| names.len() <= most)?;
    let paths = names.iter().map(|name| folder.join(name));
    Some(
        paths
            .filter(|path| files.entry(path) == Entry::Folder)
            .collect(),
    )
}

/// The worktree that a linked worktree's git directory names, unless it is gone.
pub(super) fn checkout_of(files: &dyn Files, git_dir: &Path) -> Option<PathBuf> {
    let dot_git = git_dir.join(path_in(&files.read(&git_dir.join("gitdir"))?));
    let checkout = resolve(files, dot_git.parent()?).path;
    (resolve(files, &checkout.join(".git")).entry != Entry::Absent).then_some(checkout)
}

fn path_in(text: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(text.trim_ascii()))
}

/// The worktree that a submodule's git directory names.
pub(super) fn worktree_of(files: &dyn Files, git_dir: &Path) -> Option<PathBuf> {
    let config = files.read(&git_dir.join("config"))?;
    let named = settings(&config)
        .filter(|setting| setting.is("core", "worktree"))
        .last()?
        .path();
    Some(resolve(files, &git_dir.join(named)).path)
}

/// One line of a git config.
#[derive(Debug, PartialEq, Eq)]
pub struct Setting {
    /// In lower case, without its subsection.
    pub section: String,
    /// In lower case.
    pub key: String,
    pub value: Vec<u8>,
}

impl Setting {
    pub fn is(&self, section: &str, key: &str) -> bool {
        self.section == section && self.key == key
    }

    pub fn path(&self) -> PathBuf {
        OsStr::from_bytes(&self.value).into()
    }
}

/// Reads a config as git writes it, a setting a line. Any other line comes out as a setting
/// with an odd key, so a caller that accepts only known keys refuses it.
pub fn settings(config: &[u8]) -> impl Iterator<Item = Setting> {
    let lower = |bytes: &[u8]| String::from_utf8_lossy(bytes.trim_ascii()).to_lowercase();
    let mut section = String::new();
    let config = config.strip_prefix("\u{feff}".as_bytes()).unwrap_or(config);
    config.split(|byte| *byte == b'\n').filter_map(move |line| {
        let mut line = line.trim_ascii();
        while let (Some(b'['), Some(end)) =
            (line.first(), line.iter().position(|byte| *byte == b']'))
        {
            section = lower(line[1..end].split(|byte| b" \t.\"".contains(byte)).next()?);
            line = line[end + 1..].trim_ascii();
        }
        if matches!(line.first(), None | Some(b'#' | b';')) {
            return None;
        }
        let mut halves = line.splitn(2, |byte| *byte == b'=');
        let key = lower(halves.next()?);
        Some(Setting {
            section: section.clone(),
            key,
            value: unquote(halves.next().unwrap_or_default()),
        })
    })
}

fn unquote(text: &[u8]) -> Vec<u8> {
    let (mut value, mut quoted, mut bytes) = (Vec::new(), false, text.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => quoted = !quoted,
            b'#' | b';' if !quoted => break,
            b'\\' => value.extend(bytes.next()),
            _ => value.push(*byte),
        }
    }
    value.trim_ascii().to_vec()
}

/// Whether a config holds only what `git init`, `clone`, `remote add` and naming an author write.
pub fn is_harmless(config: &[u8]) -> bool {
    #[rustfmt::skip]
    const KEYS: &[(&str, &[&str])] = &[
        ("core", &["repositoryformatversion", "filemode", "bare", "logallrefupdates", "ignorecase", "symlinks", "autocrlf"]),
        ("extensions", &["objectformat", "refstorage"]),
        ("user", &["name", "email"]),
        ("remote", &["url", "fetch"]),
        ("branch", &["remote", "merge"]),
        ("submodule", &["active", "url"]),
    ];
    // A byte-order mark would hide a header from the check below, a continued line would be read
    // differently by git, and `::` names a transport program.
    let tricky = config.starts_with("\u{feff}".as_bytes())
        || config.contains(&b'\\')
        || config.windows(2).any(|pair| pair == b"::");
    // `[name]` or `[name "subsection"]`, alone on its line.
    let is_plain_header = |line: &[u8]| {
        let count = |wanted: u8| line.iter().filter(|byte| **byte == wanted).count();
        count(b']') == 1
            && (line.ends_with(b"]") && count(b'"') == 0
                || line.ends_with(b"\"]") && count(b'"') == 2)
    };
    let mut headers = config
        .split(|byte| *byte == b'\n')
        .map(<[u8]>::trim_ascii)
        .filter(|line| line.starts_with(b"["));
    !tricky
        && headers.all(is_plain_header)
        && settings(config).all(|setting| {
            KEYS.iter()
                .any(|(section, keys)| *section == setting.section && keys.contains(&&*setting.key))
        })
}
