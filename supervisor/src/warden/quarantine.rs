//! Sets aside what a tool made at a protected name. It is renamed where it lies: that is atomic,
//! keeps all of it, and leaves it where its owner can look.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use pinfold_policy::posture::Watched;
use pinfold_policy::{OsText, Rule, git};
use pinfold_protocol::shim::Tag;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;

use super::Warden;
use super::paths::{Place, stat_in};

/// What the host's git acts on in a `.git` folder.
pub const IN_REPOSITORY: [&str; 4] = ["commondir", "config", "config.worktree", "hooks"];

const MARK: &str = ".quarantined-";
const LARGEST_CONFIG: usize = 64 << 10;

/// Gives the owner back the folders above `path`, which a tool may have locked to keep its
/// work in place. Says whether that changed anything.
pub fn open_up(path: &Path) -> bool {
    let mut folders: Vec<&Path> = path.ancestors().skip(1).collect();
    folders.reverse();
    let unlock = |folder: &Path| {
        let mode = folder
            .symlink_metadata()
            .ok()
            .filter(|found| found.is_dir())?
            .permissions()
            .mode();
        (mode & 0o700 != 0o700).then(|| {
            std::fs::set_permissions(folder, PermissionsExt::from_mode(mode | 0o700)).ok()
        })?
    };
    folders.into_iter().filter_map(unlock).count() > 0
}

pub fn random_word() -> Result<String, Errno> {
    let mut random = [0; 4];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    Ok(hex::encode(random))
}

fn set_aside(path: &Path, label: &str) -> Result<Option<OsText>, Errno> {
    let place = Place::at(path).map_err(|lost| lost.errno)?;
    // The tool cannot guess the last part, so it cannot be in the way.
    let mut name = place.name.clone();
    name.push(format!("{MARK}{label}{}", random_word()?));
    match rustix::fs::renameat(&place.folder, &place.name, &place.folder, &name) {
        Err(Errno::NOENT) => Ok(None),
        renamed => renamed.map(|()| Some(path.with_file_name(name).into())),
    }
}

impl Warden {
    pub(super) fn quarantine(&self, path: &Path, rule: Rule, tag: Option<Tag>) -> Result<()> {
        let label = tag.map(|tag| format!("{tag}-")).unwrap_or_default();
        let moved = set_aside(path, &label).or_else(|errno| {
            if open_up(path) {
                set_aside(path, &label)
            } else {
                Err(errno)
            }
        });
        let advice = match &moved {
            Ok(None) | Err(Errno::NOENT) => return Ok(()),
            Ok(Some(kept)) => format!(
                "The host later runs or trusts this path, so it was quarantined as {kept}. The operator can review it and rename it back."
            ),
            Err(errno) => format!(
                "It could not be quarantined ({errno}), so the cell was ended. Review it before the host uses it."
            ),
        };
        self.ledger.deny(
            tag,
            self.posture
                .denial_with(rule, "create", OsText::from(path), &advice),
        );
        moved
            .map(drop)
            .with_context(|| format!("cannot quarantine {}", OsText::from(path)))
    }

    /// Takes out of a tool's new `.git` folder whatever the host's git would run. Says whether the
    /// folder is still there. `is_last` is true when a run is about to return.
    pub(super) fn vet_repository(
        &self,
        dot_git: &Watched,
        tag: Option<Tag>,
        is_last: bool,
    ) -> Result<bool> {
        let set_aside = |path: &Path| self.quarantine(path, dot_git.rule, tag);
        let place = |path: &Path| {
            open_up(path);
            Place::at(path).ok().filter(|place| place.found.is_some())
        };
        match place(&dot_git.path).and_then(|place| place.kind()) {
            Some(FileType::Directory) => {}
            other => {
                return other
                    .map_or(Ok(()), |_| set_aside(&dot_git.path))
                    .map(|()| false);
            }
        }
        for found in IN_REPOSITORY
            .iter()
            .filter_map(|name| place(&dot_git.path.join(name)))
        {
            let is_harmless = match (found.name.to_str(), found.kind()) {
                (Some("config"), Some(FileType::RegularFile)) => {
                    is_harmless_config(&found, is_last).unwrap_or(false)
                }
                (Some("hooks"), Some(FileType::Directory)) => std::fs::read_dir(&found.path)
                    .is_ok_and(|mut hooks| {
                        hooks.all(|hook| {
                            hook.is_ok_and(|hook| {
                                hook.file_name().as_encoded_bytes().ends_with(b".sample")
                            })
                        })
                    }),
                _ => false,
            };
            if !is_harmless {
                set_aside(&found.path)?;
            }
        }
        Ok(true)
    }
}

/// With `renew`, a harmless config is written afresh, so that no descriptor or second link that
/// the tool has kept leads to it.
fn is_harmless_config(config: &Place, renew: bool) -> std::io::Result<bool> {
    let Some(text) = config.content(LARGEST_CONFIG) else {
        return Ok(false);
    };
    let is_harmless = git::is_harmless(&text);
    // A git that holds the lock is about to replace the file anyway.
    if is_harmless && renew && stat_in(&config.folder, "config.lock".as_ref()).is_err() {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        std::fs::File::from(rustix::fs::openat(
            &config.folder,
            "config.lock",
            flags,
            Mode::from_raw_mode(0o644),
        )?)
        .write_all(&text)?;
        rustix::fs::renameat(&config.folder, "config.lock", &config.folder, &config.name)?;
    }
    Ok(is_harmless)
}
