//! The guards: small mounts that hide a path or keep it from changing.

mod repository;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use super::mounts::Layout;
use super::{ProjectionError, Site, places};
use crate::host::{Entry, Resolved};
use crate::posture::{CellFile, Guard, GuardKind, MountKind, Network, Watched, mount_of};
use crate::{EffectClass, OsText, Rule};

type Done = Result<(), ProjectionError>;

pub(super) const MOST_GUARDS: usize = 4096;

struct Guards<'a> {
    site: &'a Site<'a>,
    layout: &'a Layout,
    placed: BTreeMap<PathBuf, (GuardKind, Rule)>,
    watched: BTreeMap<PathBuf, Rule>,
    other_worktrees: Vec<OsText>,
    included: BTreeSet<PathBuf>,
}

pub(super) struct Placed {
    pub guards: Vec<Guard>,
    pub watched: Vec<Watched>,
    pub other_worktrees: Vec<OsText>,
    pub included: Vec<OsText>,
}

pub(super) fn place(
    site: &Site,
    layout: &Layout,
    network: &Network,
) -> Result<Placed, ProjectionError> {
    let mut guards = Guards {
        site,
        layout,
        placed: BTreeMap::new(),
        watched: BTreeMap::new(),
        other_worktrees: Vec::new(),
        included: BTreeSet::new(),
    };
    for (secret, rule) in &layout.hidden {
        guards.hide(secret, *rule)?;
    }
    for cover in layout
        .mounts
        .iter()
        .filter(|mount| mount.kind == MountKind::Cover)
    {
        guards.anchor(&cover.path, None, Rule::HiddenPath);
    }
    if site.terms.denies(EffectClass::SecretAccess) {
        for file in env_files(site) {
            guards.hide(&file, EffectClass::SecretAccess.into())?;
        }
    }
    if let Network::Gateway(_) = network {
        let bundles = places::CA_BUNDLES.map(|path| (path, CellFile::Authority));
        for (path, file) in [
            ("/etc/resolv.conf", CellFile::Resolver),
            ("/etc/hosts", CellFile::Hosts),
        ]
        .into_iter()
        .chain(bundles)
        {
            let found = site.resolve(path);
            if found.entry == Entry::File {
                guards.put(
                    &found.path,
                    GuardKind::Replaced(file),
                    EffectClass::FileWriteOutsideWorktree.into(),
                );
            }
        }
    }
    if site.writable {
        guards.protect_worktree()?;
    }
    match guards.placed.len() + guards.watched.len() {
        ..=MOST_GUARDS => Ok(guards.finish()),
        _ => Err(ProjectionError::TooManyGuards),
    }
}

impl Guards<'_> {
    /// The root of the writable host mount that holds `path`.
    fn writable_root(&self, path: &Path) -> Option<&Path> {
        mount_of(&self.layout.mounts, path)
            .filter(|mount| mount.kind == MountKind::Host { writable: true })
            .map(|mount| &*mount.path)
    }

    fn put(&mut self, path: &Path, kind: GuardKind, rule: Rule) {
        let entry = self.placed.entry(path.into()).or_insert((kind, rule));
        if kind > entry.0 {
            *entry = (kind, rule);
        }
    }

    /// Guards a path and pins the folders above it, since renaming one would take the guard along.
    fn anchor(&mut self, path: &Path, kind: Option<GuardKind>, rule: Rule) {
        if let Some(kind) = kind {
            self.put(path, kind, rule);
        }
        for folder in path.ancestors().skip(1) {
            if self
                .writable_root(folder)
                .is_some_and(|root| root != folder)
                && self.site.files.entry(folder) == Entry::Folder
            {
                self.put(folder, GuardKind::Pinned, rule);
            }
        }
    }

    /// Keeps the way to a guarded path as it is. A tool could open up a folder that it owns, so
    /// being unable to look is an error wherever it can write.
    fn fix_route(&mut self, found: &Resolved, rule: Rule) -> Done {
        for (link, _) in &found.links {
            if self.writable_root(link).is_some() {
                self.anchor(link, Some(GuardKind::ReadOnly), rule);
            }
        }
        match found.entry == Entry::Denied && self.writable_root(&found.path).is_some() {
            true => Err(ProjectionError::Unreadable((&found.path).into())),
            false => Ok(()),
        }
    }

    fn hide(&mut self, found: &Resolved, rule: Rule) -> Done {
        if found.exists() {
            self.anchor(&found.path, Some(GuardKind::Hidden), rule);
        }
        self.fix_route(found, rule)
    }

    /// Makes a path read-only, or watches for it if it is missing.
    fn protect(&mut self, path: impl AsRef<Path>, rule: impl Into<Rule>) -> Done {
        let (found, rule) = (self.site.resolve(path), rule.into());
        if self.writable_root(&found.path).is_some() {
            self.anchor(
                &found.path,
                found.exists().then_some(GuardKind::ReadOnly),
                rule,
            );
            if !found.exists() {
                self.watched.entry(found.path.clone()).or_insert(rule);
            }
        }
        self.fix_route(&found, rule)
    }

    fn protect_if_present(&mut self, path: impl AsRef<Path>, rule: impl Into<Rule>) -> Done {
        match self.site.resolve(&path).entry {
            Entry::Absent => Ok(()),
            _ => self.protect(path, rule),
        }
    }

    fn protect_worktree(&mut self) -> Done {
        let site = self.site;
        let worktree = &site.worktree.path;
        let by_policy = site
            .policy
            .files
            .protect
            .iter()
            .map(|path| path.0.as_path());
        for name in places::PROTECTED.iter().map(Path::new).chain(by_policy) {
            self.protect(worktree.join(name), Rule::ProtectedPath)?;
            self.protect_link_targets(&worktree.join(name))?;
        }
        if let Some(file) = &site.host.policy_file {
            self.protect(file, Rule::ProtectedPath)?;
        }
        self.protect_dot_git(worktree)?;
        if let Some(repository) = &site.repository {
            self.protect_repository(repository)?;
        }
        if site.terms.denies(EffectClass::PackageInstall) {
            let trees = places::INSTALL_TREES.iter().map(|tree| worktree.join(tree));
            let prefixes = places::HOME_PREFIXES
                .iter()
                .filter_map(|prefix| site.in_home(prefix));
            let active = site.place("VIRTUAL_ENV").map(Path::to_path_buf);
            for path in trees
                .chain(prefixes)
                .chain(places::SYSTEM_PREFIXES.map(PathBuf::from))
                .chain(active)
            {
                self.protect_if_present(path, EffectClass::PackageInstall)?;
            }
            // Builds keep their caches among the packages.
            let modules = worktree.join("node_modules");
            for cache in [".cache", ".vite", ".vite-temp"].map(|name| modules.join(name)) {
                if site.resolve(&cache).entry == Entry::Folder
                    && site.resolve(&cache).links.is_empty()
                {
                    self.reopen(&cache, &modules, EffectClass::PackageInstall.into());
                }
            }
        }
        Ok(())
    }

    /// A hook or a setting is often a link to a file in the worktree.
    fn protect_link_targets(&mut self, folder: &Path) -> Done {
        let folder = self.site.resolve(folder).path;
        let names = self.site.files.links(&folder);
        for name in names
            .iter()
            .filter(|name| !name.as_encoded_bytes().ends_with(b".sample"))
        {
            self.protect(folder.join(name), Rule::ProtectedPath)?;
        }
        Ok(())
    }

    /// Keeps `path` writable although `within` is not, unless something else covers it too.
    fn reopen(&mut self, path: &Path, within: &Path, rule: Rule) {
        let covers = |(guarded, (kind, _)): (&PathBuf, &(GuardKind, Rule))| {
            path.starts_with(guarded) && *kind >= GuardKind::ReadOnly
        };
        let covering: Vec<&PathBuf> = self
            .placed
            .iter()
            .filter(|guard| covers(*guard))
            .map(|(guarded, _)| guarded)
            .collect();
        let by_policy = self
            .site
            .policy
            .files
            .protect
            .iter()
            .any(|name| path.starts_with(self.site.worktree.path.join(&name.0)));
        if covering == [within]
            && self.placed[within].0 == GuardKind::ReadOnly
            && !by_policy
            && self.writable_root(path).is_some()
        {
            self.put(path, GuardKind::Reopened, rule);
        }
    }

    /// Drops what a guard above already covers.
    fn finish(self) -> Placed {
        let above = |path: &Path| {
            let kinds = || {
                path.ancestors()
                    .skip(1)
                    .filter_map(|folder| self.placed.get(folder))
                    .map(|(kind, _)| *kind)
            };
            kinds()
                .find(|kind| *kind == GuardKind::Hidden)
                .or(kinds().find(|kind| *kind != GuardKind::Pinned))
        };
        let needed = |path: &Path, kind: GuardKind| match above(path) {
            Some(GuardKind::Hidden) => false,
            Some(GuardKind::ReadOnly) => !matches!(kind, GuardKind::Pinned | GuardKind::ReadOnly),
            _ => true,
        };
        let guards = self
            .placed
            .iter()
            .filter(|(path, (kind, _))| needed(path, *kind));
        let watched = self
            .watched
            .iter()
            .filter(|(path, _)| needed(path, GuardKind::ReadOnly));
        Placed {
            guards: guards
                .map(|(path, (kind, rule))| Guard {
                    path: path.into(),
                    kind: *kind,
                    rule: *rule,
                })
                .collect(),
            watched: watched
                .map(|(path, rule)| Watched {
                    path: path.into(),
                    rule: *rule,
                })
                .collect(),
            other_worktrees: self.other_worktrees,
            included: self.included.into_iter().map(Into::into).collect(),
        }
    }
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
