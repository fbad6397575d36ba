//! Landlock: the second lock on writes, and the only one on execution and host sockets.
//!
//! Reading is not handled at all. The host is meant to be readable, and secrets are mounted over.
//! Nor is truncating: that right makes every `open` walk up to the root, which slows a search by a
//! fifth. The two ways to truncate without the right to write never get past the seccomp filter.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use landlock::{
    AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError, RulesetStatus, Scope, make_bitflags,
};
use pinfold_policy::posture::{CELL_FILES, Landlock};

use crate::mounts::{is_folder, open_exact};
use crate::sys;

const MAKING: BitFlags<AccessFs> =
    make_bitflags!(AccessFs::{MakeReg | MakeDir | MakeSym | MakeSock | MakeFifo | Refer});
const REMOVING: BitFlags<AccessFs> = make_bitflags!(AccessFs::{RemoveFile | RemoveDir});

fn handled(abi: u8) -> BitFlags<AccessFs> {
    let mut rights =
        MAKING | AccessFs::WriteFile | REMOVING | AccessFs::MakeChar | AccessFs::MakeBlock;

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

pub fn restrict(rules: &Landlock) -> Result<()> {
    let handled = handled(rules.abi);
    let in_folders = MAKING
        | AccessFs::WriteFile
        | if rules.removal {
            REMOVING
        } else {
            BitFlags::empty()
        };
    let mut ruleset = create(rules.abi)?;
    let mut grant = |path: &Path, rights: BitFlags<AccessFs>| -> Result<()> {
        let fd = open_exact(path).with_context(|| format!("opening {}", path.display()))?;
        let rights = handled
            & if is_folder(&fd)? {
                rights
            } else {
                rights & (AccessFs::WriteFile | AccessFs::ResolveUnix)
            };
        if !rights.is_empty() {
            (&mut ruleset).add_rule(PathBeneath::new(fd, rights))?;
        }
        Ok(())
    };
    grant(Path::new("/dev"), AccessFs::WriteFile.into())?;
    grant(Path::new(CELL_FILES), AccessFs::ResolveUnix.into())?;
    rules
        .writable
        .iter()
        .try_for_each(|path| grant(path, in_folders))?;
    // The cell's own sockets need no rule: the right covers only those made outside it.
    rules
        .sockets
        .iter()
        .try_for_each(|path| grant(path, AccessFs::ResolveUnix.into()))?;
    anyhow::ensure!(
        ruleset.restrict_self()?.ruleset == RulesetStatus::FullyEnforced,
        "the kernel enforces only part of it"
    );
    Ok(())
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
