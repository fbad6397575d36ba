//! The mounts that make a cell's view of the host.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::state::{self, StateFolder};
use super::{ProjectionError, Site, places};
use crate::host::{Entry, Resolved};
use crate::posture::{Mount, MountKind, mount_of};
use crate::{EffectClass, PolicyPath, Rule};

const STEERED: &str = "it is reached through a link that a tool can change";

pub(super) struct Layout {
    pub mounts: Vec<Mount>,
    /// What must not be seen, where the host shows through.
    pub hidden: Vec<(Resolved, Rule)>,
    /// Host sockets that can be reached.
    pub sockets: Vec<PathBuf>,
    /// What the policy and presets opened, each with a verb for the list of exceptions.
    pub opened: Vec<(&'static str, PathBuf)>,
    /// Variables that must point at scratch, because the host has no such cache.
    pub missing_caches: Vec<&'static str>,
    pub states: Vec<StateFolder>,
}

/// Mounts by path. Paths order by component, so parents come first.
#[derive(Default)]
struct Table(BTreeMap<PathBuf, MountKind>);

impl Table {
    fn kind_at(&self, path: &Path) -> Option<&MountKind> {
        path.ancestors().find_map(|folder| self.0.get(folder))
    }

    fn shows_host(&self, path: &Path) -> bool {
        self.kind_at(path).is_none_or(MountKind::shows_host)
    }

    /// A link that a tool could have made must not choose what becomes writable.
    fn steers(&self, found: &Resolved) -> bool {
        found
            .links
            .iter()
            .any(|(link, _)| self.kind_at(link) == Some(&MountKind::Host { writable: true }))
    }

    fn add(&mut self, found: &Resolved, kind: MountKind) {
        self.0.entry(found.path.clone()).or_insert(kind);
        self.keep_links(found);
    }

    /// Makes a host path visible, if one of the cell's own folders would have lost it.
    fn reveal(&mut self, found: &Resolved) {
        if found.exists() && !self.shows_host(&found.path) {
            self.0
                .entry(found.path.clone())
                .or_insert(MountKind::Host { writable: false });
        }
        self.keep_links(found);
    }

    fn keep_links(&mut self, found: &Resolved) {
        for (link, target) in &found.links {
            if matches!(
                self.kind_at(link),
                Some(MountKind::Scratch { .. } | MountKind::Cover)
            ) {
                self.0.insert(
                    link.clone(),
                    MountKind::Link {
                        target: target.into(),
                    },
                );
            }
        }
    }

    /// A link is needed only where nothing that was added later shows the host's own.
    fn into_mounts(self) -> Vec<Mount> {
        let needed = |(path, kind): &(&PathBuf, &MountKind)| {
            !matches!(kind, MountKind::Link { .. })
                || path.parent().is_some_and(|parent| !self.shows_host(parent))
        };
        self.0
            .iter()
            .filter(needed)
            .map(|(path, kind)| Mount {
                path: path.into(),
                kind: kind.clone(),
            })
            .collect()
    }
}

pub(super) fn lay_out(site: &Site) -> Result<Layout, ProjectionError> {
    let mut table = Table::default();
    table.0.insert("/dev".into(), MountKind::Devices);
    table.0.insert("/dev/pts".into(), MountKind::Terminals);
    table.0.insert("/proc".into(), MountKind::Processes);
    let may_install = !site.terms.denies(EffectClass::PackageInstall);
    for folder in places::SCRATCH
        .iter()
        .map(|folder| site.resolve(folder))
        .filter(Resolved::exists)
    {
        let executable =
            may_install || site.writable && folder.path == Path::new(places::BUILD_SCRATCH);
        table
            .0
            .insert(folder.path, MountKind::Scratch { executable });
    }

    let mut layout = Layout {
        mounts: Vec::new(),
        hidden: Vec::new(),
        sockets: Vec::new(),
        opened: Vec::new(),
        missing_caches: Vec::new(),
        states: state::folders(site)?,
    };
    let exposed = exposures(site);
    layout.hidden = secrets(site, &exposed);
    add_worktree(site, &mut table, &layout.hidden)?;
    for home in site.homes() {
        table.reveal(&site.resolve(home));
    }
    // The folder rather than the file, so that the host can replace the file.
    let resolver = site.resolve("/etc/resolv.conf");
    if let Some(folder) = resolver.path.parent().filter(|_| resolver.exists()) {
        table.reveal(&if table.0.contains_key(folder) {
            resolver.clone()
        } else {
            site.resolve(folder)
        });
        table.keep_links(&resolver);
    }
    add_writable(site, &mut table, &mut layout)?;
    for state in layout.states.iter().filter(|state| state.lasts) {
        if table.steers(&state.folder) {
            return Err(ProjectionError::Writable {
                path: (&state.folder.path).into(),
                why: STEERED,
            });
        }
        table.0.insert(state.folder.path.clone(), MountKind::State);
        layout
            .opened
            .push(("is a preset's own state", state.folder.path.clone()));
    }

    let holders: Vec<PathBuf> = table
        .0
        .keys()
        .chain(exposed.iter().map(|(found, _)| &found.path))
        .cloned()
        .collect();
    for (secret, _) in layout
        .hidden
        .iter()
        .filter(|(secret, _)| secret.entry == Entry::Folder)
    {
        if table.shows_host(&secret.path)
            && holders.iter().any(|path| path.starts_with(&secret.path))
        {
            table.0.insert(secret.path.clone(), MountKind::Cover);
        }
    }
    for (found, _) in exposed.iter().filter(|(_, withheld)| withheld.is_none()) {
        match found.entry {
            Entry::Device => table.add(found, MountKind::Device),
            _ => table.reveal(found),
        }
        layout.sockets.extend(sockets_in(site, found));
        layout.opened.push(("is exposed", found.path.clone()));
    }
    layout.mounts = table.into_mounts();
    layout.hidden.retain(|(secret, _)| {
        mount_of(&layout.mounts, &secret.path).is_none_or(|mount| mount.kind.shows_host())
    });
    Ok(layout)
}

fn add_worktree(
    site: &Site,
    table: &mut Table,
    hidden: &[(Resolved, Rule)],
) -> Result<(), ProjectionError> {
    let path = &site.worktree.path;
    let why = match site.worktree.entry {
        Entry::Absent => Some("it does not exist"),
        Entry::Denied => Some("you have no permission to enter it"),
        Entry::Folder => unfit(site, table, hidden, path, site.writable),
        _ => Some("it is not a folder"),
    };
    if let Some(why) = why {
        return Err(ProjectionError::Worktree {
            path: path.into(),
            why,
        });
    }
    if let Some(file) = site
        .host
        .policy_file
        .as_ref()
        .map(|file| site.resolve(file))
        && file.path.starts_with(path)
        && unfit(site, table, hidden, path, true).is_none()
    {
        return Err(ProjectionError::PolicyInWorktree(file.path.into()));
    }
    if path.parent().is_some() {
        table.add(
            &site.worktree,
            MountKind::Host {
                writable: site.writable,
            },
        );
    }
    if let Some(repository) = site
        .repository
        .as_ref()
        .filter(|repository| !repository.common_dir.starts_with(path))
    {
        let writable =
            site.writable && unfit(site, table, hidden, &repository.common_dir, true).is_none();
        table.add(
            &site.resolve(&repository.common_dir),
            MountKind::Host { writable },
        );
    }
    Ok(())
}

/// Why a folder cannot be handed to a tool.
fn unfit(
    site: &Site,
    table: &Table,
    hidden: &[(Resolved, Rule)],
    path: &Path,
    writable: bool,
) -> Option<&'static str> {
    if matches!(table.0.get(path), Some(MountKind::Scratch { .. }))
        || matches!(
            table.kind_at(path),
            Some(MountKind::Devices | MountKind::Terminals | MountKind::Processes)
        )
    {
        Some("each cell has its own copy of that system folder; choose a project's folder")
    } else if hidden
        .iter()
        .any(|(secret, _)| path.starts_with(&secret.path))
    {
        Some("it is hidden from tools")
    } else if writable
        && site
            .homes()
            .any(|home| site.resolve(home).path.starts_with(path))
    {
        Some("it contains the home folder, which may not be writable; choose a project's folder")
    } else if writable && places::is_system_folder(path) {
        Some("it is a system folder, which may not be writable; choose a project's folder")
    } else {
        None
    }
}

/// The policy's writable paths, cache overlays and presets' private folders.
fn add_writable(
    site: &Site,
    table: &mut Table,
    layout: &mut Layout,
) -> Result<(), ProjectionError> {
    let in_worktree = |found: &Resolved| found.path.starts_with(&site.worktree.path);
    let private = site
        .terms
        .presets
        .values()
        .flat_map(|preset| &preset.private);
    for found in private
        .filter_map(|path| site.expand(path))
        .map(|path| site.resolve(path))
    {
        if found.entry == Entry::Folder
            && unfit(site, table, &layout.hidden, &found.path, true).is_none()
        {
            table.add(&found, MountKind::Overlay);
            layout.opened.push(("is a private copy", found.path));
        }
    }
    if !site.terms.allows(EffectClass::FileWriteOutsideWorktree) {
        return Ok(());
    }
    let mut writable: Vec<PathBuf> = site
        .policy
        .files
        .writable
        .iter()
        .filter_map(|path| site.expand(path))
        .collect();
    writable.sort();
    // A path that is missing stays read-only, which is the stricter reading.
    for found in writable
        .iter()
        .map(|path| site.resolve(path))
        .filter(Resolved::exists)
    {
        let why = unfit(site, table, &layout.hidden, &found.path, true)
            .or(table.steers(&found).then_some(STEERED));
        if let Some(why) = why {
            return Err(ProjectionError::Writable {
                path: found.path.into(),
                why,
            });
        }
        table.add(&found, MountKind::Host { writable: true });
        layout.opened.push(("is writable", found.path));
    }
    for (cache, variable) in places::CACHES {
        match site.in_home(cache).map(|path| site.resolve(path)) {
            Some(found)
                if in_worktree(&found)
                    || table.kind_at(&found.path) == Some(&MountKind::Host { writable: true }) => {}
            Some(found)
                if found.entry == Entry::Folder
                    && unfit(site, table, &layout.hidden, &found.path, true).is_none() =>
            {
                table.add(&found, MountKind::Overlay);
            }
            _ => layout.missing_caches.extend(variable),
        }
    }
    for found in places::AMONG_CACHES
        .iter()
        .filter_map(|part| site.in_home(part))
        .map(|path| site.resolve(path))
    {
        if found.exists() && table.kind_at(&found.path) == Some(&MountKind::Overlay) {
            table.add(&found, MountKind::Host { writable: false });
        }
    }
    Ok(())
}

/// What the policy and presets expose, each with the class that withholds it, if one does.
fn exposures(site: &Site) -> Vec<(Resolved, Option<EffectClass>)> {
    let own = own_paths(site);
    let stores: Vec<Resolved> = stores(site).collect();
    let named = site.policy.files.expose.iter().chain(
        site.terms
            .presets
            .values()
            .flat_map(|preset| &preset.expose),
    );
    let judge = |named: &PolicyPath| {
        let found = site.resolve(site.expand(named)?);
        let is_secret = *named == PolicyPath::SshAgent
            || stores.iter().any(|store| {
                store.path.starts_with(&found.path) || found.path.starts_with(&store.path)
            });
        let withheld = [
            (EffectClass::SecretAccess, is_secret),
            (EffectClass::EnclosureControl, found.is_enclosure()),
        ]
        .into_iter()
        .find(|(class, applies)| *applies && site.terms.denies(*class));
        let usable = found.exists() && !own.iter().any(|own| found.path.starts_with(&own.path));
        usable.then_some((found, withheld.map(|(class, _)| class)))
    };
    named.filter_map(judge).collect()
}

impl Resolved {
    /// Whether this socket, device or runtime folder belongs to a container, VM or service manager.
    pub fn is_enclosure(&self) -> bool {
        let named = |path: &Path| {
            let words = path
                .iter()
                .rev()
                .take(2)
                .map(|part| part.to_string_lossy().to_lowercase());
            path.ends_with("bus")
                || words
                    .into_iter()
                    .any(|word| places::ENCLOSURES.iter().any(|name| word.contains(name)))
        };
        matches!(self.entry, Entry::Socket | Entry::Device)
            && (named(&self.path) || self.links.iter().any(|(link, _)| named(link)))
    }
}

/// An exposed socket, or the sockets directly inside an exposed folder.
fn sockets_in(site: &Site, exposed: &Resolved) -> Vec<PathBuf> {
    let own = own_paths(site);
    let inside = match exposed.entry {
        Entry::Folder => site.files.list(&exposed.path, 256).unwrap_or_default(),
        _ => Vec::new(),
    };
    let inside = inside
        .iter()
        .map(|name| exposed.path.join(name))
        .filter(|path| site.files.entry(path) == Entry::Socket);
    std::iter::once(exposed.clone())
        .chain(inside.map(|path| site.resolve(path)))
        .filter(|found| {
            found.entry == Entry::Socket && !own.iter().any(|own| found.path.starts_with(&own.path))
        })
        .filter(|found| !(found.is_enclosure() && site.terms.denies(EffectClass::EnclosureControl)))
        .map(|found| found.path)
        .collect()
}

fn own_paths(site: &Site) -> Vec<Resolved> {
    let in_home = [places::HOME_STATE, places::PRESET_STATES].map(|part| site.in_any_home(part));
    let defaults = in_home
        .into_iter()
        .flatten()
        .chain([places::SYSTEM_STATE.into()]);
    site.host
        .own_paths
        .iter()
        .cloned()
        .chain(defaults)
        .map(|path| site.resolve(path))
        .collect()
}

fn stores<'a>(site: &'a Site) -> impl Iterator<Item = Resolved> + 'a {
    let in_homes = places::CREDENTIALS
        .iter()
        .flat_map(|store| site.in_any_home(store));
    in_homes
        .chain(places::SYSTEM_SECRETS.iter().map(PathBuf::from))
        .map(|path| site.resolve(path))
}

/// Everything to hide. A store is spared only if it is exposed by its own name, or a folder's
/// inside it; exposing a folder above does not uncover it.
fn secrets(site: &Site, exposed: &[(Resolved, Option<EffectClass>)]) -> Vec<(Resolved, Rule)> {
    let hide = site.policy.files.hide.iter().flat_map(|path| match path {
        PolicyPath::Home(part) => site.in_any_home(part),
        other => site.expand(other).into_iter().collect(),
    });
    let mut secrets: Vec<Resolved> = stores(site).collect();
    // Keys are often links into a folder of dotfiles.
    for folder in secrets.clone().into_iter().filter(|found| {
        found.entry == Entry::Folder && !site.homes().any(|home| home.starts_with(&found.path))
    }) {
        let names = site.files.links(&folder.path).unwrap_or_default();
        let inside = names
            .iter()
            .map(|name| site.resolve(folder.path.join(name)));
        let folder_exposed = exposed
            .iter()
            .any(|(found, withheld)| found.path == folder.path && withheld.is_none());
        secrets.extend(inside.filter(|found| {
            !found.path.starts_with(&folder.path) && found.entry == Entry::File && !folder_exposed
        }));
    }
    let rule_for =
        |secret: Resolved| match exposed.iter().find(|(found, _)| found.path == secret.path) {
            Some((_, None)) => None,
            Some((_, Some(class))) => Some((secret, Rule::Class(*class))),
            None => Some((secret, Rule::HiddenPath)),
        };
    let firm = hide
        .map(|path| site.resolve(path))
        .chain(own_paths(site))
        .map(|found| (found, Rule::HiddenPath));
    secrets
        .into_iter()
        // A variable may point a store at /dev/null, or a folder at the home folder itself.
        .filter(|secret| {
            secret.entry != Entry::Device
                && !site.homes().any(|home| home.starts_with(&secret.path))
        })
        .filter_map(rule_for)
        .chain(firm)
        .filter(|(secret, _)| secret.entry != Entry::Absent)
        .collect()
}
