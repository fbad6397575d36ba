//! What a posture claims for each class: the mechanism, its strength and its gap.

use std::path::PathBuf;

use super::Site;
use crate::posture::{Network, Posture, Stance, Strength};
use crate::{Decision, EffectClass, OsText, Terms};

pub(super) fn of(class: EffectClass, terms: &Terms, posture: &Posture) -> Stance {
    let (decision, source) = terms.decision(class);
    if decision == Decision::Allow {
        return Stance {
            decision,
            source,
            mechanism: None,
            strength: None,
            gap: None,
        };
    }
    let (mechanism, strength) = mechanism(class, posture);
    let gaps = gaps(class, terms, posture);
    Stance {
        decision,
        source,
        mechanism: Some(mechanism.into()),
        strength: Some(if gaps.is_empty() {
            strength
        } else {
            Strength::Partial
        }),
        gap: (!gaps.is_empty()).then(|| gaps.join(" ")),
    }
}

fn mechanism(class: EffectClass, posture: &Posture) -> (&'static str, Strength) {
    use EffectClass::*;
    use Strength::{Kernel, Mediated};
    let gateway = matches!(posture.network, Network::Gateway(_));
    match class {
        ProcessSpawn if posture.landlock.executable.is_some() => ("Landlock execute right", Kernel),
        ProcessSpawn if posture.seccomp.spawn => ("none: a preset lets any program start", Kernel),
        ProcessSpawn => ("seccomp", Kernel),
        FileDelete | GitCommit | WorkspaceMutation if !posture.worktree_writable => {
            ("read-only worktree", Kernel)
        }
        FileDelete => ("Landlock; the broker removes what the space made", Mediated),
        FileWriteOutsideWorktree => ("read-only mounts, Landlock", Kernel),
        GitCommit | WorkspaceMutation => (
            "Landlock; the broker judges each change to a git directory",
            Mediated,
        ),
        PackageInstall if posture.worktree_writable && gateway => (
            "gateway, the broker in install trees, /tmp not executable",
            Mediated,
        ),
        PackageInstall if posture.worktree_writable => (
            "network namespace, the broker in install trees, /tmp not executable",
            Mediated,
        ),
        PackageInstall if gateway => (
            "gateway, read-only install trees, scratch not executable",
            Mediated,
        ),
        PackageInstall => (
            "network namespace, read-only install trees, scratch not executable",
            Kernel,
        ),
        GitPush | PrCreate | PrPublish | VendorSyncWrite | NetworkEgress if gateway => {
            ("network namespace, gateway", Mediated)
        }
        GitPush | PrCreate | PrPublish | VendorSyncWrite | NetworkEgress => {
            ("network namespace", Kernel)
        }
        SecretAccess => ("cut environment, hiding mounts", Kernel),
        EnclosureControl if posture.seccomp.mediate_connect => {
            ("private /run and /dev, seccomp, checked connect", Mediated)
        }
        EnclosureControl => (
            "private /run and /dev, seccomp, Landlock socket right",
            Kernel,
        ),
    }
}

fn gaps(class: EffectClass, terms: &Terms, posture: &Posture) -> Vec<&'static str> {
    use EffectClass::*;
    let writable = posture.worktree_writable;
    let (gateway, tunnels) = match &posture.network {
        Network::Gateway(rules) => (true, !rules.tunnels.is_empty()),
        _ => (false, false),
    };
    let helpers = posture.landlock.executable.is_some();
    let rows: [(&[EffectClass], bool, &str); 10] = [
        (
            &[ProcessSpawn],
            helpers,
            "The dynamic loader can run a program that is not listed.",
        ),
        (
            &[ProcessSpawn],
            posture.seccomp.spawn && !helpers,
            "Any program may start, under all the cell's other rules.",
        ),
        (
            &[FileDelete],
            writable,
            "Overwriting or moving a file is still a write, and a build's output under a CACHEDIR.TAG can be removed.",
        ),
        (
            &[PackageInstall],
            writable,
            "Copying a package's files looks like any other write.",
        ),
        (
            &[GitPush, PrCreate, PrPublish],
            gateway && terms.allows(VendorSyncWrite),
            "A forge API of unknown shape passes.",
        ),
        (
            &[GitPush],
            writable,
            "A repository in a writable folder is covered only if it is a configured remote.",
        ),
        (
            &[
                GitPush,
                PrCreate,
                PrPublish,
                VendorSyncWrite,
                PackageInstall,
            ],
            tunnels,
            "What goes through the policy's tunnels is not read.",
        ),
        (
            &[SecretAccess],
            true,
            "In the worktree, .env files are hidden in its 64 shallowest folders only.",
        ),
        (
            &[EnclosureControl],
            posture.network == Network::Host || (gateway && terms.allows(VendorSyncWrite)),
            "A manager that listens on the network, on other than its usual ports, can be reached.",
        ),
        (
            &[EnclosureControl],
            !posture.landlock.sockets.is_empty(),
            "An exposed socket is known for a manager's only by its name.",
        ),
    ];
    rows.into_iter()
        .filter(|(classes, applies, _)| *applies && classes.contains(&class))
        .map(|(.., gap)| gap)
        .collect()
}

pub(super) fn exceptions(
    site: &Site,
    posture: &Posture,
    helpers: &[&str],
    opened: &[(&str, PathBuf)],
) -> Vec<String> {
    let mut all: Vec<String> = site
        .terms
        .presets
        .keys()
        .map(|name| format!("preset {name}"))
        .collect();
    if site.terms.denies(EffectClass::ProcessSpawn) && !helpers.is_empty() {
        all.push(format!("helpers may start: {}", helpers.join(", ")));
    }
    all.extend(
        posture
            .protection
            .unprotect
            .iter()
            .map(|pattern| format!("{pattern} is not protected")),
    );
    all.extend(
        opened
            .iter()
            .map(|(how, path)| format!("{} {how}", OsText::from(path))),
    );
    if let Network::Gateway(rules) = &posture.network {
        all.extend(
            rules
                .reads
                .iter()
                .map(|pattern| format!("{pattern} counts as a read")),
        );
        all.extend(
            rules
                .tunnels
                .iter()
                .map(|endpoint| format!("{endpoint} is tunnelled unread")),
        );
        all.extend(
            rules
                .resolve
                .iter()
                .map(|(name, address)| format!("{name} is dialled at {address}")),
        );
    }
    all
}
