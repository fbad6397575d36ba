//! A cell's limits, as cgroups beneath the supervisor's own. Each controller is used where the host
//! mounts it, so version 1, version 2 and the hybrid layout all work.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use anyhow::{Context, Result, ensure};
use pinfold_policy::Limits;
use rustix::process::Pid;

/// Version 2 gives controllers only to a cgroup with no process of its own, so the supervisor moves here.
const LEAF: &str = "supervisor";

/// The kernel takes no higher limit, and has no more ids.
const MOST_PIDS: u64 = 1 << 22;

/// The supervisor's cgroup for one controller.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Home {
    folder: PathBuf,
    unified: bool,
}

fn home(controller: &str) -> Option<Home> {
    static TABLES: LazyLock<[String; 2]> = LazyLock::new(|| {
        ["/proc/self/cgroup", "/proc/self/mountinfo"]
            .map(|file| fs::read_to_string(file).unwrap_or_default())
    });
    let [memberships, mounts] = &*TABLES;
    let listed =
        |list: &str, separator| list.split(separator).any(|name| name.trim() == controller);
    let find = |unified: bool| {
        let own = memberships
            .lines()
            .filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (_, own) = own.into_iter().find(|(names, _)| {
            if unified {
                names.is_empty()
            } else {
                listed(names, ',')
            }
        })?;
        mounts.lines().find_map(|line| {
            let (mount, source) = line.split_once(" - ")?;
            let (mount, source): (Vec<_>, Vec<_>) =
                (mount.split(' ').collect(), source.split(' ').collect());
            let fits = if unified {
                source[0] == "cgroup2"
            } else {
                source[0] == "cgroup" && listed(source.get(2)?, ',')
            };
            let folder = Path::new(mount.get(4)?).join(
                Path::new(own)
                    .strip_prefix(mount.get(3)?)
                    .ok()
                    .filter(|_| fits)?,
            );
            let folder = if unified && folder.ends_with(LEAF) {
                folder.parent()?.into()
            } else {
                folder
            };
            Some(Home { folder, unified })
        })
    };
    let offered = |home: &Home| {
        fs::read_to_string(home.folder.join("cgroup.controllers"))
            .is_ok_and(|names| listed(&names, ' '))
    };
    find(false).or_else(|| find(true).filter(offered))
}

/// The controllers that this process can set limits with.
pub fn controllers() -> Vec<&'static str> {
    let usable = |name: &&str| {
        home(name).is_some_and(|home| {
            rustix::fs::access(&home.folder, rustix::fs::Access::WRITE_OK).is_ok() && home.is_ours()
        })
    };
    ["memory", "pids", "cpu"]
        .into_iter()
        .filter(usable)
        .collect()
}

impl Home {
    /// In version 2, whether no other process shares this cgroup. The root cgroup is exempt.
    fn is_ours(&self) -> bool {
        let others = |list: String| {
            list.lines()
                .any(|pid| pid != std::process::id().to_string() && !is_own_child(pid))
        };
        !self.unified
            || !self.folder.join("cgroup.type").exists()
            || !fs::read_to_string(self.folder.join("cgroup.procs")).is_ok_and(others)
    }

    fn delegate(&self, controller: &str) -> Result<()> {
        let enable = || {
            fs::write(
                self.folder.join("cgroup.subtree_control"),
                format!("+{controller}"),
            )
        };
        if self.folder.join("cgroup.type").exists() {
            ensure!(self.is_ours(), "other processes share Pinfold's cgroup");
            let leaf = self.folder.join(LEAF);
            for pid in fs::read_to_string(self.folder.join("cgroup.procs"))?.lines() {
                fs::create_dir_all(&leaf)
                    .and_then(|()| fs::write(leaf.join("cgroup.procs"), pid))?;
            }
        }
        Ok(enable()?)
    }

    /// Removes the empty cgroups of supervisors that were killed.
    fn sweep(&self) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let owner = name
                .to_str()
                .and_then(|name| name.strip_prefix("pinfold-")?.split('-').next());
            if owner.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
                _ = fs::remove_dir(entry.path());
            }
        }
    }
}

/// Whether a process is a shim of this supervisor, or in one's cell.
fn is_own_child(pid: &str) -> bool {
    let parent = |pid: &String| {
        Some(
            fs::read_to_string(format!("/proc/{pid}/stat"))
                .ok()?
                .rsplit_once(") ")?
                .1
                .split(' ')
                .nth(1)?
                .to_owned(),
        )
    };
    std::iter::successors(Some(pid.to_owned()), parent)
        .take(256)
        .any(|pid| pid == std::process::id().to_string())
}

/// How often each limit has been hit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub out_of_memory: u64,
    pub forks_refused: u64,
}

pub struct Cgroup {
    folders: Vec<PathBuf>,
    /// Set as it is removed. A limit can end the whole cell, and its runs must still learn of that.
    last: OnceLock<Usage>,
}

impl Cgroup {
    pub(super) fn for_limits(limits: Limits) -> Result<Option<Self>> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        if limits == Limits::default() {
            return Ok(None);
        }
        let name = format!(
            "pinfold-{}-{}",
            std::process::id(),
            NEXT.fetch_add(1, Relaxed)
        );
        let mut cgroup = Self {
            folders: Vec::new(),
            last: OnceLock::new(),
        };
        let wanted = [
            ("memory", limits.memory.map(|bytes| bytes.get())),
            // The shim does not count.
            (
                "pids",
                limits
                    .processes
                    .map(|count| MOST_PIDS.min(u64::from(count.get()) + 1)),
            ),
            (
                "cpu",
                limits
                    .cpu_percent
                    .map(|percent| u64::from(percent.get()) * 1000),
            ),
        ];
        for (controller, amount) in wanted
            .into_iter()
            .filter_map(|(controller, amount)| Some((controller, amount?)))
        {
            cgroup.limit(&name, controller, amount).with_context(|| {
                format!("the {controller} limit cannot be enforced; use the system daemon, or start Pinfold in a cgroup of its own with `systemd-run --user --scope -p Delegate=yes`")
            })?;
        }
        Ok(Some(cgroup))
    }

    fn limit(&mut self, name: &str, controller: &str, amount: u64) -> Result<()> {
        let home = home(controller).context("Pinfold's cgroup has no such controller")?;
        if home.unified {
            home.delegate(controller)?;
        }
        let folder = home.folder.join(name);
        if !self.folders.contains(&folder) {
            home.sweep();
            fs::create_dir(&folder).with_context(|| format!("making {}", folder.display()))?;
            self.folders.push(folder.clone());
        }
        // Swap would otherwise stretch the memory limit. Its files exist only where it is accounted.
        let (file, swap) = match (controller, home.unified) {
            ("memory", true) => ("memory.max", Some(("memory.swap.max", 0))),
            ("memory", false) => (
                "memory.limit_in_bytes",
                Some(("memory.memsw.limit_in_bytes", amount)),
            ),
            ("cpu", true) => ("cpu.max", None),
            ("cpu", false) => ("cpu.cfs_quota_us", None),
            _ => ("pids.max", None),
        };
        for (file, amount) in [(file, amount)]
            .into_iter()
            .chain(swap.filter(|(file, _)| folder.join(file).exists()))
        {
            fs::write(folder.join(file), amount.to_string())
                .with_context(|| format!("setting {file}"))?;
        }
        Ok(())
    }

    pub(super) fn admit(&self, pid: Pid) -> Result<()> {
        let join = |folder: &PathBuf| {
            fs::write(
                folder.join("cgroup.procs"),
                pid.as_raw_nonzero().to_string(),
            )
        };
        self.folders
            .iter()
            .try_for_each(join)
            .context("joining its cgroup")
    }

    pub fn usage(&self) -> Usage {
        let count = |files: &[&str], key: &str| {
            let texts = self.folders.iter().flat_map(|folder| {
                files
                    .iter()
                    .filter_map(move |file| fs::read_to_string(folder.join(file)).ok())
            });
            texts
                .filter_map(|text| {
                    text.lines()
                        .find_map(|line| line.strip_prefix(key)?.parse::<u64>().ok())
                })
                .sum()
        };
        self.last.get().copied().unwrap_or_else(|| Usage {
            out_of_memory: count(&["memory.events", "memory.oom_control"], "oom_kill "),
            forks_refused: count(&["pids.events"], "max "),
        })
    }

    pub(super) fn remove(&self) {
        _ = self.last.set(self.usage());
        self.folders
            .iter()
            .for_each(|folder| _ = fs::remove_dir(folder));
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.remove();
    }
}
