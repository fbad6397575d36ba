//! Finds what a writable worktree protects beyond names: the paths that its links and git's config lead to.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use super::mounts::Layout;
use super::{ProjectionError, Site, places};
use crate::change::names;
use crate::git::config::Config;
use crate::git::named::UserConfig;
use crate::git::repository::{self, Repository};
use crate::host::Entry;
use crate::pattern::Matcher;
use crate::posture::{Protection, Treatment, mount_of};
use crate::{EffectClass, OsText, Pattern, Rule};

type Done = Result<(), ProjectionError>;

/// Each of a repository's submodules and linked worktrees costs a look at its config.
const MOST_CHECKOUTS: usize = 1024;

struct Finder<'a> {
    site: &'a Site<'a>,
    layout: &'a Layout,
    user_config: UserConfig,
    named: BTreeSet<(PathBuf, Treatment)>,
    in_checkouts: BTreeSet<PathBuf>,
    git_dirs: BTreeSet<PathBuf>,
}

pub(super) fn find(site: &Site, layout: &Layout) -> Result<Protection, ProjectionError> {
    if !site.writable {
        return Ok(Protection::default());
    }
    let global = [".gitconfig", ".config/git/config"]
        .iter()
        .filter_map(|file| site.in_home(file));
    let user_config = UserConfig {
        home: site.homes().next().unwrap_or(Path::new("/")).into(),
        files: global
            .chain(["/etc/gitconfig".into()])
            .map(OsText::from)
            .collect(),
    };
    let lists = [&site.policy.files.protect]
        .into_iter()
        .chain(&site.terms.protect);
    let protect: Vec<Vec<Pattern>> = lists.filter(|list| !list.is_empty()).cloned().collect();
    let unprotect: Vec<Pattern> = site
        .policy
        .files
        .unprotect
        .iter()
        .map(|it| it.0.clone())
        .collect();
    if protect
        .iter()
        .chain([&unprotect])
        .any(|list| list.len() > crate::MOST_PATTERNS)
    {
        return Err(ProjectionError::TooManyPatterns);
    }
    let mut finder = Finder {
        site,
        layout,
        user_config,
        named: BTreeSet::new(),
        in_checkouts: BTreeSet::new(),
        git_dirs: BTreeSet::new(),
    };
    finder.follow_top_links(&protect, &unprotect)?;
    if let Some(file) = &site.host.policy_file {
        finder.name(file, Treatment::Denied(Rule::ProtectedPath))?;
    }
    if let Some(repository) = &site.repository {
        finder.follow_repository(repository)?;
    }
    if site.terms.denies(EffectClass::PackageInstall) {
        finder.name_install_trees()?;
    }
    if finder.named.len() > super::guards::MOST_GUARDS {
        return Err(ProjectionError::TooManyGuards);
    }
    Ok(Protection {
        protect,
        unprotect,
        named: finder
            .named
            .into_iter()
            .map(|(path, treatment)| (path.into(), treatment))
            .collect(),
        in_checkouts: finder.in_checkouts.into_iter().map(OsText::from).collect(),
        git_dirs: finder.git_dirs.into_iter().map(OsText::from).collect(),
        own_git_dir: site.repository.as_ref().map(|it| (&it.git_dir).into()),
        user_config: finder.user_config,
    })
}

impl Finder<'_> {
    fn is_writable(&self, path: &Path) -> bool {
        mount_of(&self.layout.mounts, path).is_some_and(|mount| mount.kind.changes_host())
    }

    /// Names where a path leads, and each link on the way. A tool could open up a folder that it
    /// owns, so being unable to look is an error wherever it can write.
    fn name(&mut self, path: &Path, treatment: Treatment) -> Done {
        let found = self.site.resolve(path);
        if found.entry == Entry::Denied && self.is_writable(&found.path) {
            return Err(ProjectionError::Unreadable(found.path.into()));
        }
        // A link to the top of the worktree would protect all of it.
        let target = Some(found.path).filter(|path| !self.site.worktree.path.starts_with(path));
        for path in found.links.into_iter().map(|(link, _)| link).chain(target) {
            if self.is_writable(&path) {
                self.named.insert((path, treatment));
            }
        }
        Ok(())
    }

    /// A hook or a setting is often a link to a file in the worktree. `path` is protected by its name already.
    fn follow_links(&mut self, path: &Path, treatment: Treatment) -> Done {
        let found = self.site.resolve(path);
        if !found.links.is_empty() {
            self.name(path, treatment)?;
        }
        if found.entry != Entry::Folder {
            return Ok(());
        }
        let Some(names) = self.site.files.links(&found.path) else {
            return match self.is_writable(&found.path) {
                true => Err(ProjectionError::Unreadable(found.path.into())),
                false => Ok(()),
            };
        };
        let mut links = names
            .iter()
            .filter(|name| !name.as_encoded_bytes().ends_with(b".sample"));
        links.try_for_each(|name| self.name(&found.path.join(name), treatment))
    }

    fn follow_top_links(&mut self, protect: &[Vec<Pattern>], unprotect: &[Pattern]) -> Done {
        let (site, worktree) = (self.site, &self.site.worktree.path);
        let lifted = (!unprotect.is_empty())
            .then(|| Matcher::new(unprotect).ok())
            .flatten();
        let links = site.files.links(worktree).unwrap_or_default();
        let linked = links
            .into_iter()
            .filter(|name| names::built_in(&[name.as_encoded_bytes()]).is_some());
        let folders = names::FOLDERS.iter().map(PathBuf::from);
        for name in linked.map(PathBuf::from).chain(folders) {
            if !lifted
                .as_ref()
                .is_some_and(|lifted| lifted.matches(&name, true))
            {
                self.follow_links(&worktree.join(name), Treatment::Held)?;
            }
        }
        let mut literals = protect.iter().flatten().filter_map(Pattern::literal);
        literals.try_for_each(|name| self.follow_links(&worktree.join(name), Treatment::Protected))
    }

    fn follow_repository(&mut self, own: &Repository) -> Done {
        let site = self.site;
        let mut checkouts = VecDeque::from([site.worktree.path.clone()]);
        for git_dir in own.linked(site.files, MOST_CHECKOUTS) {
            match repository::checkout_of(site.files, &git_dir) {
                Some(checkout) if self.is_writable(&checkout) => checkouts.push_back(checkout),
                // git takes a worktree that the cell cannot see for gone, and would prune its index.
                Some(_) => self.name(&git_dir, Treatment::Kept)?,
                None => {}
            }
        }
        let mut seen = BTreeSet::new();
        while let Some(checkout) = checkouts
            .pop_front()
            .filter(|_| seen.len() < MOST_CHECKOUTS)
        {
            if site.resolve(checkout.join(".git")).entry == Entry::Denied
                && self.is_writable(&checkout)
            {
                return Err(ProjectionError::Unreadable(checkout.into()));
            }
            let Some(repository) =
                Repository::at(site.files, &checkout).filter(|_| seen.insert(checkout.clone()))
            else {
                continue;
            };
            self.follow_git_dir(&repository, &checkout)?;
            let list = site
                .files
                .read(&site.resolve(checkout.join(".gitmodules")).path)
                .unwrap_or_default();
            let paths = Config::parse(&list)
                .settings
                .into_iter()
                .filter(|it| it.is("submodule", "path"));
            let inner = paths
                .take(MOST_CHECKOUTS)
                .map(|setting| site.resolve(checkout.join(setting.path())).path);
            checkouts.extend(inner.filter(|inner| inner.starts_with(&checkout)));
        }
        Ok(())
    }

    fn follow_git_dir(
        &mut self,
        Repository {
            git_dir,
            common_dir,
        }: &Repository,
        checkout: &Path,
    ) -> Done {
        let (site, user) = (self.site, self.user_config.clone());
        // Any other has the shape of a git directory, or is none: a tool can write what leads here.
        if *checkout == site.worktree.path && self.is_writable(common_dir) {
            self.git_dirs.extend([git_dir.clone(), common_dir.clone()]);
        }
        for name in ["config", "hooks"] {
            self.follow_links(&common_dir.join(name), Treatment::Held)?;
        }
        let settings =
            user.settings(site.files, &[common_dir, git_dir])
                .map_err(|file| match site.files.read(&site.resolve(&file).path) {
                    None if site.resolve(&file).entry != Entry::Absent => {
                        ProjectionError::Unreadable(file.into())
                    }
                    _ => ProjectionError::ConfigTooLarge(file.into()),
                })?;
        let (hook_folders, scripts) = (
            user.hook_folders(&settings, checkout),
            user.scripts(site.files, &settings, checkout),
        );
        let relative = hook_folders
            .iter()
            .chain(&scripts)
            .filter_map(|path| path.strip_prefix(checkout).ok());
        self.in_checkouts.extend(
            relative
                .filter(|name| name.file_name().is_some())
                .map(Path::to_path_buf),
        );
        for folder in hook_folders {
            if site.resolve(&folder).path != checkout {
                self.name(&folder, Treatment::Held)?;
                self.follow_links(&folder, Treatment::Held)?;
            }
        }
        for file in scripts.iter().chain(&settings.included) {
            self.name(file, Treatment::Held)?;
        }
        if !site.terms.allows(EffectClass::GitPush) {
            for remote in user
                .remotes_on_disk(&settings, checkout)
                .iter()
                .map(|path| site.resolve(path))
            {
                if remote.exists() && remote.path != *common_dir {
                    self.name(&remote.path, Treatment::Denied(EffectClass::GitPush.into()))?;
                }
            }
        }
        Ok(())
    }

    fn name_install_trees(&mut self) -> Done {
        let site = self.site;
        let trees = places::INSTALL_TREES
            .iter()
            .map(|tree| site.worktree.path.join(tree));
        let prefixes = places::HOME_PREFIXES
            .iter()
            .filter_map(|prefix| site.in_home(prefix));
        let active = site.place("VIRTUAL_ENV").map(Path::to_path_buf);
        // By its own name it is an install tree already, with room for builds' caches.
        let linked = Some(site.worktree.path.join("node_modules"))
            .filter(|path| !site.resolve(path).links.is_empty());
        let all = trees
            .chain(prefixes)
            .chain(places::SYSTEM_PREFIXES.map(PathBuf::from))
            .chain(active)
            .chain(linked);
        all.filter(|path| site.resolve(path).entry != Entry::Absent)
            .try_for_each(|path| self.name(&path, Treatment::InstallTree))
    }
}
