//! Builds the cell's view of the file system, in place: the host turns read-only and the
//! posture's mounts are laid over it. Nothing is unmounted, which would wait for the kernel.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::{Context, Result};
use pinfold_policy::posture::{AGENT_SOCKET, CELL_FILES, Mount, MountKind};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags as Attr, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags,
};

use crate::guards::{HIDDEN_FILE, HIDDEN_FOLDER};
use crate::privileges;
use crate::sys::{Reach, set_mount_flags};
use pinfold_protocol::shim::Plan;

pub const READ_ONLY: Attr = Attr::MOUNT_ATTR_RDONLY;
const INERT: Attr = Attr::MOUNT_ATTR_NOSUID.union(Attr::MOUNT_ATTR_NODEV);
const NO_EXEC: Attr = Attr::MOUNT_ATTR_NOEXEC;

pub const DEVICES: [&str; 6] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

/// One tmpfs backs all of a cell's own folders, so one size bounds them. It is attached here
/// to be cut up, and the cell's `/dev` then covers it.
const STAGE: &str = "/dev";

/// Returns the agent's socket, if the cell has one. The cell's `/proc` is not yet in place.
pub fn build(plan: &Plan, held: &OwnedFd) -> Result<Option<OwnedFd>> {
    // A mount that arrived from the host later would be writable.
    mount::mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )
    .context("making mounts private")?;

    let devices = DEVICES.map(|path| Mount {
        path: path.into(),
        kind: MountKind::Device,
    });
    let mut mounts: Vec<&Mount> = plan.posture.mounts.iter().chain(&devices).collect();
    mounts.sort_by(|a, b| Path::cmp(&a.path, &b.path));
    mounts.dedup_by(|a, b| a.path == b.path);
    mounts.retain(|mount| mount.kind != MountKind::Processes);
    let step = |mount: &Mount| format!("mounting {}", mount.path);

    // The host's parts are taken while they are still in sight, and still writable.
    let from_host: Vec<_> = mounts
        .iter()
        .map(|mount| take_from_host(mount).with_context(|| step(mount)))
        .collect::<Result<_>>()?;
    set_mount_flags(
        open_exact("/")?,
        READ_ONLY | INERT,
        Attr::empty(),
        Reach::Tree,
    )
    .context("making the host read-only")?;

    let size = plan.scratch_bytes.map(|bytes| bytes.to_string());
    // Each inode pins about a kibibyte of kernel memory.
    let inodes = plan
        .scratch_bytes
        .map(|bytes| (bytes / 1024).max(4096).to_string());
    let options: Vec<_> = [("size", &size), ("nr_inodes", &inodes)]
        .into_iter()
        .filter_map(|(key, value)| Some((key, value.as_deref()?)))
        .collect();
    attach(
        new_filesystem("tmpfs", &options, INERT).context("making scratch")?,
        open_exact(STAGE)?,
    )?;
    stage_held(held).context("mounting the held copies")?;
    let trees = mounts
        .iter()
        .zip(from_host)
        .enumerate()
        .map(|(index, (mount, taken))| {
            prepare(mount, taken, &Path::new(STAGE).join(index.to_string()))
                .with_context(|| step(mount))
        });
    let trees: Vec<_> = trees.collect::<Result<_>>()?;

    for (mount, tree) in mounts.iter().zip(&trees) {
        place(mount, tree.as_ref()).with_context(|| step(mount))?;
    }
    furnish_dev(plan).context("filling /dev")?;
    let agent = plan
        .posture
        .agent_socket
        .then(|| UnixListener::bind(AGENT_SOCKET))
        .transpose()
        .context("making the agent's socket")?;
    for (mount, tree) in mounts.iter().zip(&trees) {
        if let (MountKind::Cover | MountKind::Devices, Some(tree)) = (&mount.kind, tree) {
            set_mount_flags(tree, READ_ONLY, Attr::empty(), Reach::One)
                .with_context(|| step(mount))?;
        }
    }
    Ok(agent.map(OwnedFd::from))
}

/// A copy can be shown only from a mount in this namespace. No tool reaches this one, once the stage is covered.
fn stage_held(held: &OwnedFd) -> io::Result<()> {
    let spot = Path::new(STAGE).join("held");
    fs::create_dir(&spot)?;
    set_mount_flags(held, INERT, Attr::empty(), Reach::One)?;
    attach(held, open_exact(&spot)?)?;
    Ok(mount::mount_change(&spot, MountPropagationFlags::PRIVATE)?)
}

fn take_from_host(mount: &Mount) -> Result<Option<OwnedFd>> {
    // Devices work on a read-only mount, and it keeps their owner from changing the host's nodes.
    let flags = match mount.kind {
        MountKind::Host { writable: true } => INERT,
        MountKind::Host { writable: false } => INERT | READ_ONLY,
        MountKind::State => INERT | NO_EXEC,
        MountKind::Device => READ_ONLY,
        MountKind::Overlay => return Ok(Some(open_source(&mount.path)?)),
        _ => return Ok(None),
    };
    let tree = clone_tree(open_source(&mount.path)?)?;
    set_mount_flags(&tree, flags, Attr::empty(), Reach::Tree)?;
    Ok(Some(tree))
}

/// Makes the detached mount that goes at `mount.path`. `own` is its share of the scratch tmpfs.
fn prepare(mount: &Mount, taken: Option<OwnedFd>, own: &Path) -> Result<Option<OwnedFd>> {
    let share = |mode: u32, flags: Attr| -> Result<OwnedFd> {
        DirBuilder::new().mode(mode).create(own)?;
        let tree = clone_tree(open_exact(own)?)?;
        set_mount_flags(&tree, flags, Attr::empty(), Reach::One)?;
        Ok(tree)
    };
    Ok(Some(match (&mount.kind, taken) {
        (MountKind::Scratch { executable }, _) => {
            share(0o1777, if *executable { INERT } else { NO_EXEC })?
        }
        (MountKind::Cover, _) => share(0o700, NO_EXEC)?,
        (MountKind::Devices, _) => share(0o755, NO_EXEC)?,
        (MountKind::Terminals, _) => new_filesystem(
            "devpts",
            &[("ptmxmode", "0666"), ("mode", "0620"), ("max", "64")],
            NO_EXEC | Attr::MOUNT_ATTR_NOSUID,
        )?,
        (MountKind::Overlay, Some(lower)) => match overlay(&lower, own) {
            Ok(tree) => tree,
            // Some file systems cannot be a lower layer. Read-only is the stricter stand-in.
            Err(_) => {
                let tree = clone_tree(&lower)?;
                set_mount_flags(&tree, READ_ONLY | INERT, Attr::empty(), Reach::Tree)?;
                tree
            }
        },
        (_, taken) => return Ok(taken),
    }))
}

/// A `/proc` for this process's namespace. It is read-only, because uid 0 needs no capability to
/// write most of `/proc/sys`.
pub fn new_proc() -> Result<OwnedFd> {
    new_filesystem("proc", &[], READ_ONLY | INERT | NO_EXEC).context(
        "mounting a fresh /proc, which is refused where the host's is partly masked, as in containers; unmask it",
    )
}

fn overlay(lower: &OwnedFd, own: &Path) -> Result<OwnedFd> {
    // The overlay's top folder takes the upper layer's owner, which must open nothing new.
    let (stat, uid) = (rustix::fs::fstat(lower)?, rustix::process::geteuid());
    anyhow::ensure!(stat.st_uid == uid.as_raw(), "the folder is another user's");
    let [upper, work] = ["upper", "work"].map(|name| format!("{}-{name}", own.display()));
    DirBuilder::new()
        .mode(stat.st_mode & 0o777)
        .create(&upper)?;
    fs::create_dir(&work)?;
    let lower = format!("/proc/self/fd/{}", lower.as_raw_fd());
    let mut options = vec![
        ("lowerdir", &*lower),
        ("upperdir", &upper),
        ("workdir", &work),
        ("index", "off"),
        ("metacopy", "off"),
    ];
    if fs::read_to_string("/proc/self/uid_map")?
        .split_whitespace()
        .nth(2)
        != Some("4294967295")
    {
        // In a user namespace the trusted.* attributes are out of reach.
        options.push(("userxattr", ""));
    }
    Ok(privileges::as_overlay_mounter(|| {
        new_filesystem("overlay", &options, INERT)
    })??)
}

fn place(mount: &Mount, tree: Option<&OwnedFd>) -> io::Result<()> {
    let path: &Path = &mount.path;
    let make_parent = || {
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(path.parent().unwrap_or(path))
    };
    let Some(tree) = tree else {
        let MountKind::Link { target } = &mount.kind else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        return make_parent().and_then(|()| symlink(target, path));
    };
    // A mount point can be missing only in one of the cell's own folders.
    let point = open_exact(path).or_else(|error| {
        if error.kind() != io::ErrorKind::NotFound {
            return Err(error);
        }
        make_parent()?;
        match is_folder(tree)? {
            true => DirBuilder::new().mode(0o755).create(path)?,
            false => drop(File::create_new(path)?),
        }
        open_exact(path)
    })?;
    attach(tree, point)
}

fn furnish_dev(plan: &Plan) -> io::Result<()> {
    for (link, target) in DEVICE_LINKS {
        symlink(target, link)?;
    }
    let folder = Path::new(CELL_FILES);
    DirBuilder::new().mode(0o755).create(folder)?;
    DirBuilder::new()
        .mode(0o500)
        .create(folder.join(HIDDEN_FOLDER))?;
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o000)
        .open(folder.join(HIDDEN_FILE))?;
    plan.files
        .iter()
        .try_for_each(|(file, content)| fs::write(folder.join(file.name()), content))
}

/// Opens the very thing at a resolved path: a link that appeared on the way since is an error.
pub fn open_exact(path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(
        CWD,
        path.as_ref(),
        flags,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?)
}

/// As [`open_exact`], but the last component may not be a link either.
fn open_source(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat2(
        CWD,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?)
}

pub fn is_folder(fd: impl AsFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode).is_dir())
}

pub fn clone_tree(source: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    Ok(mount::open_tree(
        source,
        "",
        flags | OpenTreeFlags::AT_EMPTY_PATH,
    )?)
}

pub fn attach(tree: impl AsFd, point: impl AsFd) -> io::Result<()> {
    Ok(mount::move_mount(
        tree,
        "",
        point,
        "",
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH,
    )?)
}

/// An option with an empty value is a flag.
fn new_filesystem(kind: &str, options: &[(&str, &str)], flags: Attr) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        match *value {
            "" => mount::fsconfig_set_flag(&context, *key)?,
            value => mount::fsconfig_set_string(&context, *key, value)?,
        }
    }
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(
        &context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        flags,
    )?)
}
