//! Landlock: the second lock on a read-only mount, and the only one on a writable worktree, on
//! execution and on host sockets.
//!
//! Reading is not handled at all. The host is meant to be readable, and secrets are mounted over.
//! Nor is truncating: that right makes every `open` walk up to the root, which slows a search by a
//! fifth. The two ways to truncate without the right to write never get past the seccomp filter.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use landlock::{
    AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError, RulesetStatus, Scope, make_bitflags,
};
use pinfold_policy::posture::{CELL_FILES, Landlock};

use crate::mounts::{DEVICES, is_folder, open_exact};
use crate::sys;

const CHANGING: BitFlags<AccessFs> = make_bitflags!(AccessFs::{
    WriteFile | MakeReg | MakeDir | MakeSym | MakeSock | MakeFifo | Refer | RemoveFile | RemoveDir
});

fn handled(abi: u8) -> BitFlags<AccessFs> {
    let mut rights = CHANGING | AccessFs::MakeChar | AccessFs::MakeBlock;
    rights.set(AccessFs::ResolveUnix, abi >= 9);
    rights
}

fn strict() -> Ruleset {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}

fn create(abi: u8) -> Result<RulesetCreated, RulesetError> {
    let ruleset = strict().handle_access(handled(abi))?;
    if abi >= 6 {
        ruleset
            .scope(Scope::AbstractUnixSocket | Scope::Signal)?
            .create()
    } else {
        ruleset.create()
    }
}

/// The newest ABI whose features this kernel really accepts; some report more. 0 if there is none.
pub fn usable_abi() -> u8 {
    (1..=sys::landlock_version())
        .rev()
        .find(|abi| *abi == 1 || create(*abi).is_ok())
        .unwrap_or(0)
}

/// Rules that are being gathered.
struct Grants {
    handled: BitFlags<AccessFs>,
    ruleset: RulesetCreated,
}

impl Grants {
    fn beneath(&mut self, fd: impl AsFd, rights: BitFlags<AccessFs>) -> Result<()> {
        let on_files = AccessFs::WriteFile | AccessFs::ResolveUnix;
        let rights = self.handled
            & if is_folder(&fd)? {
                rights
            } else {
                rights & on_files
            };
        if !rights.is_empty() {
            (&mut self.ruleset).add_rule(PathBeneath::new(fd, rights))?;
        }
        Ok(())
    }

    fn at<P: AsRef<Path>>(
        &mut self,
        paths: impl IntoIterator<Item = P>,
        rights: BitFlags<AccessFs>,
    ) -> Result<()> {
        paths.into_iter().try_for_each(|path| {
            let fd = open_exact(&path)
                .with_context(|| format!("opening {}", path.as_ref().display()))?;
            self.beneath(fd, rights)
        })
    }

    fn enforce(self) -> Result<()> {
        let status = self.ruleset.restrict_self()?.ruleset;
        anyhow::ensure!(
            status == RulesetStatus::FullyEnforced,
            "the kernel enforces only part of it"
        );
        Ok(())
    }
}

/// The broker writes where tools may, and its held copies. In the host's `/proc` it opens a tool's own files for it.
pub fn restrict_broker(rules: &Landlock, held: &OwnedFd, host_proc: &OwnedFd) -> Result<()> {
    // Newer rights and scopes are about sockets and signals, and the broker uses both for tools.
    const FILES_ONLY: u8 = 2;
    let mut grants = Grants {
        handled: handled(FILES_ONLY),
        ruleset: create(FILES_ONLY)?,
    };
    grants.at(["/dev"], AccessFs::WriteFile.into())?;
    grants.at(rules.writable.iter().chain(&rules.brokered), CHANGING)?;
    grants.beneath(held, CHANGING)?;
    grants.beneath(host_proc, AccessFs::WriteFile.into())?;
    grants.enforce()
}

/// Tools get no right at all where the broker makes the changes.
pub fn restrict_tools(rules: &Landlock) -> Result<()> {
    let mut grants = Grants {
        handled: handled(rules.abi),
        ruleset: create(rules.abi)?,
    };
    grants.at([CELL_FILES], AccessFs::ResolveUnix.into())?;
    // One by one, as a worktree can lie under `/dev/shm`.
    grants.at(DEVICES, AccessFs::WriteFile.into())?;
    grants.at(&rules.writable, CHANGING)?;
    // The cell's own sockets need no rule: the right covers only those made outside it.
    grants.at(&rules.sockets, AccessFs::ResolveUnix.into())?;
    grants.enforce()
}

/// A further layer for one run, under which only `programs` can be executed.
pub fn only_executing<'a>(programs: impl Iterator<Item = &'a Path>) -> Result<OwnedFd> {
    // A layer that does not grant Refer forbids every move between folders.
    let mut ruleset = strict()
        .handle_access(AccessFs::Execute | AccessFs::Refer)?
        .create()?
        .add_rule(PathBeneath::new(PathFd::new("/")?, AccessFs::Refer))?;
    for program in programs.filter_map(|path| PathFd::new(path).ok()) {
        ruleset = ruleset.add_rule(PathBeneath::new(program, AccessFs::Execute))?;
    }
    Option::from(ruleset).context("Landlock made no ruleset")
}
