//! The guards: small mounts that hide a path or keep it from changing.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use super::git::{self, Members, Repository};
use super::mounts::Layout;
use super::{ProjectionError, Site, places};
use crate::host::{Entry, Resolved};
use crate::posture::{CellFile, Guard, GuardKind, MountKind, Network, Watched, mount_of};
use crate::{EffectClass, Rule};

type Done = Result<(), ProjectionError>;

struct Guards<'a> {
    site: &'a Site<'a>,
    layout: &'a Layout,
    placed: BTreeMap<PathBuf, (GuardKind, Rule)>,
    watched: BTreeMap<PathBuf, Rule>,
}

pub(super) fn place(
    site: &Site,
    layout: &Layout,
    network: &Network,
) -> Result<(Vec<Guard>, Vec<Watched>), ProjectionError> {
    let mut guards = Guards { site, layout, placed: BTreeMap::new(), watched: BTreeMap::new() };
    for (secret, rule) in &layout.hidden {
        guards.hide(secret, *rule)?;
    }
    for cover in layout.mounts.iter().filter(|mount| mount.kind == MountKind::Cover) {
        guards.anchor(&cover.path, None, Rule::HiddenPath);
    }
    if site.terms.denies(EffectClass::SecretAccess) {
        for file in env_files(site) {
            guards.hide(&file, EffectClass::SecretAccess.into())?;
        }
    }
    if let Network::Gateway(_) = network {
        let bundles = places::CA_BUNDLES.map(|path| (path, CellFile::Authority));
        for (path, file) in
            [("/etc/resolv.conf", CellFile::Resolver), ("/etc/hosts", CellFile::Hosts)]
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
    Ok(guards.finish())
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
            if self.writable_root(folder).is_some_and(|root| root != folder)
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
            self.anchor(&found.path, found.exists().then_some(GuardKind::ReadOnly), rule);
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
        let by_policy = site.policy.files.protect.iter().map(|path| path.0.as_path());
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
            let prefixes = places::HOME_PREFIXES.iter().filter_map(|prefix| site.in_home(prefix));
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

    /// A `.git` folder stays writable but cannot be swapped; a `.git` file cannot change at all.
    fn protect_dot_git(&mut self, checkout: &Path) -> Done {
        let found = self.site.resolve(checkout.join(".git"));
        if found.entry != Entry::Folder {
            return self.protect(checkout.join(".git"), Rule::ProtectedPath);
        }
        if self.writable_root(&found.path).is_some() {
            self.anchor(&found.path, Some(GuardKind::Pinned), Rule::ProtectedPath);
        }
        self.fix_route(&found, Rule::ProtectedPath)
    }

    fn protect_repository(&mut self, repository: &Repository) -> Done {
        let (site, common) = (self.site, &repository.common_dir);
        let no_commits = site.terms.denies(EffectClass::GitCommit);
        self.protect_git_dir(common, &site.worktree.path)?;

        let list = common.join("worktrees");
        let mut linked = vec![repository.git_dir.clone()];
        match repository.linked(site.files) {
            _ if site.terms.denies(EffectClass::WorkspaceMutation) => {
                self.protect(&list, EffectClass::WorkspaceMutation)?
            }
            Members::TooMany => self.protect(&list, Rule::ProtectedPath)?,
            Members::Each(others) => linked.extend(others),
        }
        for git_dir in linked.iter().filter(|git_dir| *git_dir != common) {
            for name in ["commondir", "gitdir", "config.worktree"] {
                self.protect(git_dir.join(name), Rule::ProtectedPath)?;
            }
            if no_commits {
                self.protect(git_dir.join("HEAD"), EffectClass::GitCommit)?;
                self.protect_if_present(git_dir.join("reftable"), EffectClass::GitCommit)?;
            }
        }
        if repository.git_dir != *common {
            self.reopen(&repository.git_dir, &list, Rule::ProtectedPath);
        }

        let mut owners = vec![common, &repository.git_dir];
        owners.dedup();
        for owner in owners {
            match repository.submodules(site.files, owner) {
                Members::TooMany => self.protect(owner.join("modules"), Rule::ProtectedPath)?,
                Members::Each(git_dirs) => {
                    for git_dir in git_dirs {
                        let checkout = git::worktree_of(site.files, &git_dir);
                        self.protect_git_dir(&git_dir, checkout.as_ref().unwrap_or(&git_dir))?;
                        // A tool can take it out of .gitmodules, but not out of this config.
                        if let Some(checkout) =
                            checkout.filter(|checkout| site.resolve(checkout.join(".git")).exists())
                        {
                            self.protect_dot_git(&checkout)?;
                        }
                    }
                }
            }
        }
        self.protect_submodule_entries()?;
        if site.terms.denies(EffectClass::WorkspaceMutation) {
            // The last two are where git looks for remotes that are not in its config.
            for path in [
                site.worktree.path.join(".gitmodules"),
                common.join("remotes"),
                common.join("branches"),
            ] {
                self.protect(path, EffectClass::WorkspaceMutation)?;
            }
        }
        Ok(())
    }

    /// The `.git` entry of each submodule that is checked out.
    fn protect_submodule_entries(&mut self) -> Done {
        const MOST: usize = 512;
        let mut checkouts = VecDeque::from([self.site.worktree.path.clone()]);
        for _ in 0..MOST {
            let Some(checkout) = checkouts.pop_front() else { break };
            let list = self
                .site
                .files
                .read(&self.site.resolve(checkout.join(".gitmodules")).path)
                .unwrap_or_default();
            for setting in
                git::settings(&list).filter(|setting| setting.is("submodule", "path")).take(MOST)
            {
                let inner = self.site.resolve(checkout.join(setting.path())).path;
                let dot_git = self.site.resolve(inner.join(".git"));
                if inner != checkout
                    && inner.starts_with(&checkout)
                    && dot_git.entry != Entry::Absent
                {
                    self.protect_dot_git(&inner)?;
                    if dot_git.entry == Entry::Folder {
                        self.protect_git_dir(&dot_git.path, &inner)?;
                    }
                    checkouts.push_back(inner);
                }
            }
        }
        Ok(())
    }

    fn protect_git_dir(&mut self, git_dir: &Path, checkout: &Path) -> Done {
        let site = self.site;
        let fixed_remotes = site.terms.denies(EffectClass::WorkspaceMutation);
        let config_rule =
            if fixed_remotes { EffectClass::WorkspaceMutation.into() } else { Rule::ProtectedPath };
        self.protect(git_dir.join("config"), config_rule)?;
        for name in ["config.worktree", "hooks", "commondir"] {
            self.protect(git_dir.join(name), Rule::ProtectedPath)?;
        }
        self.protect_link_targets(&git_dir.join("hooks"))?;

        let has_remote = self.protect_named_in_config(git_dir, checkout)?;
        if site.terms.denies(EffectClass::GitCommit) {
            for name in ["HEAD", "refs", "packed-refs", "reftable", "info/grafts"] {
                self.protect(git_dir.join(name), EffectClass::GitCommit)?;
            }
            let (refs, remotes) = (git_dir.join("refs"), git_dir.join("refs/remotes"));
            if has_remote && matches!(site.files.entry(&remotes), Entry::Folder | Entry::Absent) {
                self.reopen(&remotes, &refs, EffectClass::GitCommit.into());
            }
        }
        Ok(())
    }

    /// A hook or a setting is often a link to a file in the worktree.
    fn protect_link_targets(&mut self, folder: &Path) -> Done {
        let folder = self.site.resolve(folder).path;
        let names = self.site.files.list(&folder, 64).unwrap_or_default();
        for name in names.iter().filter(|name| !name.as_encoded_bytes().ends_with(b".sample")) {
            self.protect(folder.join(name), Rule::ProtectedPath)?;
        }
        Ok(())
    }

    /// Protects the hooks, included files and remotes on disk that a config names. Says whether
    /// it names any remote.
    fn protect_named_in_config(
        &mut self,
        git_dir: &Path,
        checkout: &Path,
    ) -> Result<bool, ProjectionError> {
        let site = self.site;
        let from = |base: &Path, path: PathBuf| match path.strip_prefix("~") {
            Ok(part) => site.in_home(part).unwrap_or_default(),
            Err(_) => base.join(path),
        };
        let global =
            [".gitconfig", ".config/git/config"].iter().filter_map(|file| site.in_home(file));
        let mut files: VecDeque<PathBuf> =
            global.chain([git_dir.join("config"), git_dir.join("config.worktree")]).collect();
        let mut has_remote = false;
        for _ in 0..16 {
            let Some(file) = files.pop_front() else { break };
            let text = site.files.read(&site.resolve(&file).path).unwrap_or_default();
            for setting in git::settings(&text).take(4096) {
                match (setting.section.as_str(), setting.key.as_str()) {
                    ("core", "hookspath") if !setting.value.is_empty() => {
                        let hooks = from(checkout, setting.path());
                        if site.resolve(&hooks).path != checkout {
                            self.protect(&hooks, Rule::ProtectedPath)?;
                        }
                    }
                    ("include" | "includeif", "path") => {
                        let included = from(file.parent().unwrap_or(git_dir), setting.path());
                        self.protect(&included, Rule::ProtectedPath)?;
                        files.push_back(included);
                    }
                    ("remote", "url" | "pushurl") => {
                        has_remote = true;
                        let url = setting.path();
                        let on_disk = url.strip_prefix("file:").map_or_else(
                            |_| from(checkout, url.clone()),
                            |path| Path::new("/").join(path),
                        );
                        let remote = site.resolve(on_disk).path;
                        if !site.terms.allows(EffectClass::GitPush)
                            && !site.worktree.path.starts_with(&remote)
                            && remote != git_dir
                        {
                            self.protect_if_present(remote, EffectClass::GitPush)?;
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(has_remote)
    }

    /// Keeps `path` writable although `within` is not, unless something else covers it too.
    fn reopen(&mut self, path: &Path, within: &Path, rule: Rule) {
        let covers = |(guarded, (kind, _)): (&PathBuf, &(GuardKind, Rule))| {
            path.starts_with(guarded) && *kind >= GuardKind::ReadOnly
        };
        let covering: Vec<&PathBuf> =
            self.placed.iter().filter(|guard| covers(*guard)).map(|(guarded, _)| guarded).collect();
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
    fn finish(self) -> (Vec<Guard>, Vec<Watched>) {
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
        let guards = self.placed.iter().filter(|(path, (kind, _))| needed(path, *kind));
        let watched = self.watched.iter().filter(|(path, _)| needed(path, GuardKind::ReadOnly));
        (
            guards
                .map(|(path, (kind, rule))| Guard { path: path.into(), kind: *kind, rule: *rule })
                .collect(),
            watched.map(|(path, rule)| Watched { path: path.into(), rule: *rule }).collect(),
        )
    }
}

/// The worktree's `.env` files, from a search whose cost does not grow with the tree.
fn env_files(site: &Site) -> Vec<Resolved> {
    const FOLDERS: usize = 64;
    const NAMES: usize = 256;
    const USUAL: [&str; 6] =
        [".env", ".env.local", ".env.development", ".env.production", ".env.staging", ".env.test"];
    const TEMPLATES: [&str; 4] = [".example", ".sample", ".template", ".dist"];
    const SKIPPED: [&str; 4] = ["node_modules", "target", "venv", "vendor"];
    let (mut found, mut queue) = (Vec::new(), VecDeque::from([site.worktree.path.clone()]));
    for _ in 0..FOLDERS {
        let Some(folder) = queue.pop_front() else { break };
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
