//! The guards: small mounts that hide a path, or put the cell's own version there.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;

use super::mounts::Layout;
use super::{ProjectionError, Site, places};
use crate::host::{Entry, Resolved};
use crate::posture::{CellFile, Guard, GuardKind, Network, mount_of};
use crate::{EffectClass, Rule};

pub(super) const MOST_GUARDS: usize = 4096;

/// Parents come first.
pub(super) fn place(
    site: &Site,
    layout: &Layout,
    network: &Network,
) -> Result<Vec<Guard>, ProjectionError> {
    let mut secrets = layout.hidden.clone();
    if site.terms.denies(EffectClass::SecretAccess) {
        secrets.extend(
            env_files(site)
                .into_iter()
                .map(|file| (file, EffectClass::SecretAccess.into())),
        );
    }
    let mut placed = BTreeMap::<PathBuf, (GuardKind, Rule)>::new();
    for (secret, rule) in secrets {
        // A tool could open up a folder that it owns, so being unable to look is an error wherever it can write.
        let is_writable =
            mount_of(&layout.mounts, &secret.path).is_some_and(|mount| mount.kind.changes_host());
        if secret.entry == Entry::Denied && is_writable {
            return Err(ProjectionError::Unreadable(secret.path.into()));
        } else if secret.exists() {
            placed
                .entry(secret.path)
                .or_insert((GuardKind::Hidden, rule));
        }
    }
    if let Network::Gateway(_) = network {
        let bundles = places::CA_BUNDLES.map(|path| (path, CellFile::Authority));
        let names = [
            ("/etc/resolv.conf", CellFile::Resolver),
            ("/etc/hosts", CellFile::Hosts),
        ];
        for (path, file) in names.into_iter().chain(bundles) {
            let (found, rule) = (
                site.resolve(path),
                EffectClass::FileWriteOutsideWorktree.into(),
            );
            if found.entry == Entry::File {
                placed
                    .entry(found.path)
                    .or_insert((GuardKind::Replaced(file), rule));
            }
        }
    }
    if placed.len() > MOST_GUARDS {
        return Err(ProjectionError::TooManyGuards);
    }
    let outermost = placed
        .iter()
        .filter(|(path, _)| !path.ancestors().skip(1).any(|it| placed.contains_key(it)));
    Ok(outermost
        .map(|(path, (kind, rule))| Guard {
            path: path.into(),
            kind: *kind,
            rule: *rule,
        })
        .collect())
}

/// The worktree's `.env` files, from a search whose cost does not grow with the tree.
fn env_files(site: &Site) -> Vec<Resolved> {
    const FOLDERS: usize = 64;
    const NAMES: usize = 256;
    const USUAL: [&str; 6] = [
        ".env",
        ".env.local",
        ".env.development",
        ".env.production",
        ".env.staging",
        ".env.test",
    ];
    const TEMPLATES: [&str; 4] = [".example", ".sample", ".template", ".dist"];
    const SKIPPED: [&str; 4] = ["node_modules", "target", "venv", "vendor"];
    let (mut found, mut queue) = (Vec::new(), VecDeque::from([site.worktree.path.clone()]));
    for _ in 0..FOLDERS {
        let Some(folder) = queue.pop_front() else {
            break;
        };
        let mut names = site.files.list(&folder, NAMES).unwrap_or_default();
        if names.len() == NAMES {
            names.extend(USUAL.map(Into::into));
        }
        for name in names {
            let (text, path) = (name.to_string_lossy(), folder.join(&name));
            if text == ".env"
                || text == ".envrc"
                || (text.starts_with(".env.") && !TEMPLATES.iter().any(|end| text.ends_with(end)))
            {
                found.push(site.resolve(path));
            } else if !text.starts_with('.')
                && !SKIPPED.contains(&&*text)
                && queue.len() < FOLDERS
                && site.files.entry(&path) == Entry::Folder
            {
                queue.push_back(path);
            }
        }
    }
    found.retain(|file| matches!(file.entry, Entry::File | Entry::Denied));
    found
}
