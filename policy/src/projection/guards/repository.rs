//! The guards in a writable worktree's git directories.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use super::{Done, Guards};
use crate::host::{Entry, LONGEST_READ};
use crate::posture::GuardKind;
use crate::projection::ProjectionError;
use crate::projection::git::{self, MOST_CONFIGS, Members, Repository};
use crate::{EffectClass, Rule};

impl Guards<'_> {
    /// A `.git` folder stays writable but cannot be swapped; a `.git` file cannot change at all.
    pub(super) fn protect_dot_git(&mut self, checkout: &Path) -> Done {
        let found = self.site.resolve(checkout.join(".git"));
        if found.entry != Entry::Folder {
            return self.protect(checkout.join(".git"), Rule::ProtectedPath);
        }
        if self.writable_root(&found.path).is_some() {
            self.anchor(&found.path, Some(GuardKind::Pinned), Rule::ProtectedPath);
        }
        self.fix_route(&found, Rule::ProtectedPath)
    }

    pub(super) fn protect_repository(&mut self, repository: &Repository) -> Done {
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
        let mut owners = BTreeSet::from([common, &repository.git_dir]);
        for git_dir in linked
            .iter()
            .filter(|git_dir| **git_dir != repository.git_dir)
        {
            match git::checkout_of(site.files, git_dir) {
                Some(checkout) if self.writable_root(&checkout).is_some() => {
                    self.protect_dot_git(&checkout)?;
                    owners.insert(git_dir);
                }
                checkout => {
                    self.protect(git_dir.join("modules"), Rule::ProtectedPath)?;
                    self.other_worktrees
                        .extend(checkout.map(|_| git_dir.into()));
                }
            }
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

        for owner in owners {
            self.protect_submodules(owner)?;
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

    /// The git directories of the submodules of the git directory `owner`.
    fn protect_submodules(&mut self, owner: &Path) -> Done {
        let (site, modules) = (self.site, owner.join("modules"));
        let Members::Each(git_dirs) = git::submodules(site.files, owner) else {
            return self.protect(modules, Rule::ProtectedPath);
        };
        for git_dir in git_dirs {
            let checkout = git::worktree_of(site.files, &git_dir);
            self.protect_git_dir(&git_dir, checkout.as_ref().unwrap_or(&git_dir))?;
            // A tool can take it out of .gitmodules, but not out of this config.
            if let Some(checkout) = checkout.filter(|it| site.resolve(it.join(".git")).exists()) {
                self.protect_dot_git(&checkout)?;
            }
            // With a config, a folder on the way would pass for a git directory, and end the search.
            for folder in git_dir
                .ancestors()
                .skip(1)
                .take_while(|it| it.starts_with(&modules))
            {
                if site.files.entry(&folder.join("config")) == Entry::Absent {
                    self.protect(folder.join("config"), Rule::ProtectedPath)?;
                }
            }
        }
        Ok(())
    }

    /// The `.git` entry of each submodule that is checked out.
    fn protect_submodule_entries(&mut self) -> Done {
        const MOST: usize = 512;
        let mut checkouts = VecDeque::from([self.site.worktree.path.clone()]);
        for _ in 0..MOST {
            let Some(checkout) = checkouts.pop_front() else {
                break;
            };
            let list = self
                .site
                .files
                .read(&self.site.resolve(checkout.join(".gitmodules")).path)
                .unwrap_or_default();
            for setting in git::settings(&list)
                .filter(|setting| setting.is("submodule", "path"))
                .take(MOST)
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
        let config_rule = if fixed_remotes {
            EffectClass::WorkspaceMutation.into()
        } else {
            Rule::ProtectedPath
        };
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
        let global = [".gitconfig", ".config/git/config"]
            .iter()
            .filter_map(|file| site.in_home(file));
        let own = [git_dir.join("config"), git_dir.join("config.worktree")];
        let mut files: VecDeque<PathBuf> =
            global.chain(["/etc/gitconfig".into()]).chain(own).collect();
        let (mut has_remote, mut seen) = (false, BTreeSet::new());
        while let Some(file) = files.pop_front() {
            let real = site.resolve(&file).path;
            if !seen.insert(real.clone()) {
                continue;
            }
            let text = site.files.read(&real).unwrap_or_default();
            if seen.len() > MOST_CONFIGS || text.len() >= LONGEST_READ {
                return Err(ProjectionError::ConfigTooLarge(file.into()));
            }
            for setting in git::settings(&text) {
                match (setting.section.as_str(), setting.key.as_str()) {
                    ("core", "hookspath") if !setting.value.is_empty() => {
                        let hooks = from(checkout, setting.path());
                        // Husky's hooks, in `_`, only run their namesakes in the folder above.
                        let scripts = hooks.parent().filter(|_| hooks.ends_with("_"));
                        for folder in [&*hooks].into_iter().chain(scripts) {
                            if site.resolve(folder).path != checkout {
                                self.protect(folder, Rule::ProtectedPath)?;
                                self.protect_link_targets(folder)?;
                            }
                        }
                    }
                    ("include" | "includeif", "path") => {
                        let included = from(file.parent().unwrap_or(git_dir), setting.path());
                        self.protect(&included, Rule::ProtectedPath)?;
                        let real = site.resolve(&included).path;
                        if self.writable_root(&real).is_some() {
                            self.included.insert(real);
                        }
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
}
