//! The one function from terms and a host to a posture.

mod environment;
mod guards;
mod mounts;
mod places;
mod protection;
mod stance;
mod state;

use std::path::{Path, PathBuf};

pub use self::places::LOADERS;
use self::state::StateFolder;
use crate::git::named::MOST_CONFIGS;
use crate::git::repository::Repository;
use crate::host::{Entry, Files, Host, LONGEST_READ, Resolved, resolve};
use crate::network::GatewayRules;
use crate::posture::{Landlock, Mount, Network, Posture, Seccomp};
use crate::{ClassSet, EffectClass, OsText, Policy, PolicyPath, Terms};

/// The oldest Landlock that lets a file move between folders.
const OLDEST_ABI: u8 = 2;
/// The first Landlock that guards Unix sockets by path.
const SOCKET_ABI: u8 = 9;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ProjectionError {
    #[error(
        "Landlock ABI {0} is too old: Pinfold needs ABI {OLDEST_ABI} (Linux 5.19), with `landlock` in the kernel's lsm= list"
    )]
    OldLandlock(u8),
    #[error("cannot use {path} as the worktree: {why}")]
    Worktree { path: OsText, why: &'static str },
    #[error("the policy makes {path} writable, but {why}")]
    Writable { path: OsText, why: &'static str },
    #[error(
        "the preset {0} keeps its state under ~/.local/state, which lies in the worktree or does not exist; choose a project's folder, or set XDG_STATE_HOME"
    )]
    NoPlaceForState(String),
    #[error(
        "cannot look at {0} to protect it; give yourself permission to read it and to search its folder"
    )]
    Unreadable(OsText),
    #[error(
        "cannot protect the hooks that git's config names, as {0} takes it past {files} files, or is {mebibytes} MiB or more; make it smaller",
        files = MOST_CONFIGS,
        mebibytes = LONGEST_READ >> 20
    )]
    ConfigTooLarge(OsText),
    #[error(
        "more than {most} paths would have to be hidden or protected; look for a folder of hooks that is full of links, or a git config that names that many",
        most = guards::MOST_GUARDS
    )]
    TooManyGuards,
    #[error("a list of patterns has more than {} of them", crate::MOST_PATTERNS)]
    TooManyPatterns,
    #[error(
        "the policy {0} lies in the worktree, where a tool could have written it; keep it elsewhere"
    )]
    PolicyInWorktree(OsText),
}

/// Lays `terms` over a host. `worktree` is absolute. `files` is all that it reads.
pub fn project(
    policy: &Policy,
    terms: &Terms,
    host: &Host,
    worktree: &Path,
    files: &dyn Files,
) -> Result<Posture, ProjectionError> {
    let abi = host
        .platform
        .landlock_abi
        .min(policy.kernel.max_landlock_abi.unwrap_or(u8::MAX));
    if abi < OLDEST_ABI {
        return Err(ProjectionError::OldLandlock(abi));
    }
    let site = Site::new(policy, terms, host, worktree, files);
    let network = site.network();
    let layout = mounts::lay_out(&site)?;
    let guards = guards::place(&site, &layout, &network)?;
    let protection = protection::find(&site, &layout)?;
    // Landlock's rights reach all that is beneath a folder. So the broker also takes over scratch
    // that has a worktree in it.
    let is_brokered = |mount: &&Mount| {
        layout
            .mounts
            .iter()
            .any(|inner| inner.kind.changes_host() && mount.path.holds(&inner.path))
    };
    let (brokered, writable): (Vec<_>, Vec<_>) = layout
        .mounts
        .iter()
        .filter(|mount| mount.kind.is_writable())
        .partition(is_brokered);
    let paths = |mounts: &[&Mount]| mounts.iter().map(|mount| mount.path.clone()).collect();
    let helpers: Vec<&str> = match terms.denies(EffectClass::ProcessSpawn) {
        true => terms
            .excepted(EffectClass::ProcessSpawn, |preset| &preset.helpers)
            .map(String::as_str)
            .collect(),
        false => vec!["*"],
    };
    let limits_programs = !helpers.is_empty() && !helpers.contains(&"*");
    let mut posture = Posture {
        mode: terms.mode,
        worktree: (&site.worktree.path).into(),
        worktree_writable: site.writable,
        user: host.user.clone(),
        platform: host.platform.clone(),
        policy: policy.digest.clone(),
        classes: Default::default(),
        exceptions: Vec::new(),
        landlock: Landlock {
            abi,
            writable: paths(&writable),
            brokered: paths(&brokered),
            sockets: layout.sockets.iter().map(OsText::from).collect(),
            executable: limits_programs.then(|| site.programs(&helpers)),
        },
        seccomp: Seccomp {
            spawn: !helpers.is_empty(),
            mediate_connect: abi < SOCKET_ABI,
            brokered: !brokered.is_empty(),
            limits_programs,
        },
        environment: environment::of(&site, &layout, &network, !helpers.contains(&"*")),
        network,
        guards,
        protection,
        seeds: layout.states.iter().map(StateFolder::seeds).collect(),
        limits: terms.limits,
        agent_socket: terms.in_space,
        mounts: layout.mounts,
    };
    posture.exceptions = stance::exceptions(&site, &posture, &helpers, &layout.opened);
    posture.classes = EffectClass::ALL
        .iter()
        .map(|class| (*class, stance::of(*class, terms, &posture)))
        .collect();
    Ok(posture)
}

/// The inputs, with the few lookups that every step needs.
struct Site<'a> {
    policy: &'a Policy,
    terms: &'a Terms,
    host: &'a Host,
    files: &'a dyn Files,
    worktree: Resolved,
    writable: bool,
    repository: Option<Repository>,
}

impl<'a> Site<'a> {
    fn new(
        policy: &'a Policy,
        terms: &'a Terms,
        host: &'a Host,
        worktree: &Path,
        files: &'a dyn Files,
    ) -> Self {
        let worktree = resolve(files, worktree);
        let repository = Repository::find(files, &worktree.path);
        Self {
            policy,
            terms,
            host,
            files,
            worktree,
            writable: terms.mode.profile().worktree_writable,
            repository,
        }
    }

    fn resolve(&self, path: impl AsRef<Path>) -> Resolved {
        resolve(self.files, path.as_ref())
    }

    fn place(&self, variable: &str) -> Option<&Path> {
        self.host
            .places
            .get(variable)
            .map(|value| &**value)
            .filter(|path| path.is_absolute())
    }

    /// The caller's `HOME`, then the account's.
    fn homes(&self) -> impl Iterator<Item = &Path> {
        let named = self.place("HOME");
        named.into_iter().chain(
            self.host
                .account_home
                .as_deref()
                .filter(move |home| Some(*home) != named),
        )
    }

    /// Where variables moved a part of the home folder to.
    fn moved(&self, part: &Path) -> impl Iterator<Item = PathBuf> {
        let moved = |(variable, prefix): &(&str, &str)| {
            Some(self.place(variable)?.join(part.strip_prefix(prefix).ok()?))
        };
        places::MOVED_BY
            .iter()
            .filter_map(moved)
            .collect::<Vec<_>>()
            .into_iter()
    }

    /// The place where the caller's programs look for a part of the home folder.
    fn in_home(&self, part: impl AsRef<Path>) -> Option<PathBuf> {
        self.moved(part.as_ref())
            .last()
            .or_else(|| Some(self.homes().next()?.join(part)))
    }

    /// Every place where a part of the home folder could be.
    fn in_any_home(&self, part: impl AsRef<Path>) -> Vec<PathBuf> {
        self.homes()
            .map(|home| home.join(&part))
            .chain(self.moved(part.as_ref()))
            .collect()
    }

    fn expand(&self, path: &PolicyPath) -> Option<PathBuf> {
        match path {
            PolicyPath::Absolute(path) => Some(path.clone()),
            PolicyPath::Home(part) => self.in_home(part),
            PolicyPath::SshAgent => self
                .place("SSH_AUTH_SOCK")
                .filter(|path| self.resolve(path).entry == Entry::Socket)
                .map(Path::to_path_buf),
        }
    }

    fn network(&self) -> Network {
        let rules = &self.policy.network;
        if self.terms.denies(EffectClass::NetworkEgress) {
            return Network::Loopback;
        }
        if ClassSet::GATEWAY
            .iter()
            .all(|class| self.terms.allows(class))
            && !rules.restricts_hosts()
        {
            return Network::Host;
        }
        let preset_reads = self
            .terms
            .excepted(EffectClass::VendorSyncWrite, |preset| &preset.reads);
        Network::Gateway(GatewayRules {
            allow: rules.allow.clone(),
            deny: rules.deny.clone(),
            reads: rules.reads.iter().chain(preset_reads).cloned().collect(),
            tunnels: rules.tunnels.clone(),
            resolve: rules.resolve.clone(),
        })
    }

    /// The files behind the helpers' names, with the folders where they keep their own helpers.
    fn programs(&self, helpers: &[&str]) -> Vec<OsText> {
        let in_home = places::HOME_HELPER_FOLDERS
            .iter()
            .filter_map(|folder| self.in_home(folder));
        let folders: Vec<PathBuf> = places::HELPER_FOLDERS
            .iter()
            .map(PathBuf::from)
            .chain(in_home)
            .collect();
        let mut paths: Vec<PathBuf> = LOADERS.iter().map(PathBuf::from).collect();
        for helper in helpers {
            if let Ok(path) = helper.parse::<PolicyPath>() {
                paths.extend(self.expand(&path));
                continue;
            }
            for folder in &folders {
                paths.push(folder.join(helper));
                paths.extend(["lib", "libexec"].map(|private| {
                    folder
                        .with_file_name(private)
                        .join(format!("{helper}-core"))
                }));
            }
        }
        let mut found: Vec<OsText> = paths
            .iter()
            .map(|path| self.resolve(path))
            .filter(Resolved::exists)
            .map(|found| found.path.into())
            .collect();
        found.sort();
        found.dedup();
        found
    }
}
