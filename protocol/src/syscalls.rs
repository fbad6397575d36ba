//! The system calls that a cell traps, and why. The filter is compiled from this table, and the
//! broker reads the same table to learn what a trapped call was.

use libc::*;
use pinfold_policy::posture::Seccomp;

use crate::shim::TAG_RESOURCE;
use Attribute::*;
use Test::*;
use Trap::*;

/// Secrets that let the shim's own calls through the filter, carried in a register that the call
/// ignores. A tool can read neither the filter nor the shim's memory.
#[derive(Clone, Copy, Default)]
pub struct Keys {
    /// Lets the shim fork a run, tag it and set its umask.
    pub launch: u64,
    /// Spares a run's first `exec` the round trip. A separate key, as the registers of a process
    /// in mid-`exec` can be read.
    pub exec: u64,
}

impl Keys {
    pub fn random() -> std::io::Result<Self> {
        let mut bytes = [0; 16];
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
        let both = u128::from_ne_bytes(bytes);
        Ok(Self {
            launch: both as u64,
            exec: (both >> 64) as u64,
        })
    }
}

/// A condition on an argument's register.
#[derive(Debug, Clone, Copy)]
pub enum Test {
    Is(u8, u32),
    IsNot(u8, u32),
    /// Argument, mask, value.
    Masked(u8, u32, u32),
    /// Any of these bits is set.
    Any(u8, u32),
    /// Compares all 64 bits.
    Not(u8, u64),
}

impl Test {
    fn holds(self, args: &[u64; 6]) -> bool {
        let low = |index: u8| args[usize::from(index)] as u32;
        match self {
            Is(index, value) => low(index) == value,
            IsNot(index, value) => low(index) != value,
            Masked(index, mask, value) => low(index) & mask == value,
            Any(index, bits) => low(index) & bits != 0,
            Not(index, value) => args[usize::from(index)] != value,
        }
    }
}

/// Which arguments name a file: a folder's descriptor, if the call has one, and a path.
#[derive(Debug, Clone, Copy)]
pub struct At(pub Option<usize>, pub usize);

#[derive(Debug, Clone, Copy)]
pub enum Flags {
    Fixed(c_int),
    Arg(usize),
}

impl Flags {
    pub fn of(self, args: &[u64; 6]) -> c_int {
        match self {
            Self::Fixed(flags) => flags,
            Self::Arg(index) => args[index] as c_int,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Trap {
    /// Never runs. The text says what it is and what to do instead.
    Refuse(&'static str),
    /// Never runs: a new process, where the posture denies them.
    Spawn,
    /// Never runs: a socket to a hypervisor.
    Hypervisor,
    /// The program, with its arguments in the next register.
    Exec(At),
    Open(At, Flags),
    /// `openat2`, whose flags are in memory.
    OpenHow,
    /// The mode is in the next register.
    MakeFolder(At),
    /// The mode and the device are in the next registers.
    MakeNode(At),
    /// The target is in the first register.
    Symlink(At),
    /// The flags may hold `AT_SYMLINK_FOLLOW`.
    Link(At, At, Flags),
    Rename(At, At, Flags),
    Remove(At, Flags),
    /// The length is in the next register.
    Truncate(At),
    /// Changes metadata. The number is that of the argument at which the new value begins.
    Alter(Subject, Attribute, usize),
    Connect,
    Bind,
    /// Runs as it is. The broker must not go on using the old one.
    Umask,
    /// Runs as it is. A signal's handler can interrupt calls that wait for the broker.
    Handler,
    /// Runs as it is. A debugger wants a process, which the broker may be tracing.
    Trace,
    /// Never runs, and fails as on a kernel without it, so that its caller does without.
    Missing(c_int),
}

/// The file whose metadata changes.
#[derive(Debug, Clone, Copy)]
pub enum Subject {
    /// The flags may hold `AT_SYMLINK_NOFOLLOW` and `AT_EMPTY_PATH`.
    Path(At, Flags),
    /// It is in the first register.
    Descriptor,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Attribute {
    Mode,
    Owner,
    /// Two times, each of seconds and of a fraction whose unit is this many nanoseconds. With 0 there is no fraction.
    Times(i64),
    SetXattr,
    /// As `SetXattr`, with the value, its size and the flags in a structure.
    SetXattrArgs,
    RemoveXattr,
    /// What `chattr` sets, by an `ioctl` whose argument has this size.
    InodeFlags(usize),
}

#[derive(Debug, Clone)]
pub struct Row {
    pub name: &'static str,
    pub number: c_long,
    /// All must hold.
    pub when: Vec<Test>,
    pub trap: Trap,
}

impl Row {
    pub fn matches(&self, number: c_long, args: &[u64; 6]) -> bool {
        self.number == number && self.when.iter().all(|test| test.holds(args))
    }
}

// Calls newer than the libc crate's lists. From 424 on, every architecture has the same numbers.
const FCHMODAT2: c_long = 452;
const SETXATTRAT: c_long = 463;
const REMOVEXATTRAT: c_long = 466;
const OPEN_TREE_ATTR: c_long = 467;
const FILE_SETATTR: c_long = 469;
/// Calls after this one are newer than this table. Any of them might change a file, so none is offered.
pub const NEWEST_CALL: u32 = 471;

// From <linux/fs.h>, <linux/fsverity.h>, <linux/fscrypt.h>, <linux/btrfs.h> and bcachefs.
const FS_IOC_FSSETXATTR: u32 = 0x401c_5820;
/// Each makes, removes or freezes a file through a descriptor that is open only for reading.
const UNGOVERNED_REQUESTS: [u32; 11] = [
    0x4080_6685,
    0x800c_6613,
    0x5000_9401,
    0x5000_940e,
    0x5000_940f,
    0x5000_9417,
    0x5000_9418,
    0x4008_941a,
    0x5000_943f,
    0x4020_bc10,
    0x4020_bc11,
];
#[cfg(target_arch = "aarch64")]
#[allow(non_upper_case_globals)]
const SYS_renameat: c_long = 38;

const MOUNTING: Trap = Refuse(
    "Mounts cannot be changed in a cell. Run the program without its own sandbox or container.",
);
const NAMESPACES: Trap = Refuse(
    "A cell cannot make or join namespaces. Turn the program's own sandbox off, as with Chromium's --no-sandbox.",
);
const RING: Trap = Refuse(
    "io_uring would pass by the system call filter. Most programs fall back to ordinary calls.",
);
const KERNEL: Trap = Refuse("Tools cannot load code into the kernel or observe it.");
const KEYRING: Trap =
    Refuse("Kernel keyrings are shared with the host. Keep the secret in a file or a variable.");
const INJECTION: Trap = Refuse("Tools cannot type into a terminal.");
const SHIM: Trap =
    Refuse("Process 1's limits and priority pass to later runs, so they cannot be changed.");
const TAG: Trap =
    Refuse("The limit on file locks marks this run's processes, so it cannot be changed.");
const VOLUMES: Trap = Refuse(
    "Subvolumes, snapshots, encryption and verity cannot be set up in a cell. Use plain folders.",
);
const FAMILY: Trap = Refuse("Only Unix, IP and netlink sockets are offered.");
const DATAGRAM: Trap = Refuse(
    "Before Landlock ABI 9 a Unix datagram socket could reach the host's services. Use a stream or seqpacket socket.",
);

const NAMESPACE_FLAGS: c_int = CLONE_NEWNS
    | CLONE_NEWUSER
    | CLONE_NEWPID
    | CLONE_NEWNET
    | CLONE_NEWIPC
    | CLONE_NEWUTS
    | CLONE_NEWCGROUP;
const WRITING: c_int = O_WRONLY | O_RDWR | O_CREAT | O_TRUNC;
const FOLLOW: Flags = Flags::Fixed(0);
const NO_FOLLOW: Flags = Flags::Fixed(AT_SYMLINK_NOFOLLOW);
const PATH: At = At(None, 0);
const AT: At = At(Some(0), 1);

fn has(index: u8, bits: c_int) -> Test {
    Any(index, bits as u32)
}

/// The first row that matches a call says what it is.
#[rustfmt::skip]
pub fn table(rules: Seccomp, keys: Keys) -> Vec<Row> {
    let mut rows = Vec::with_capacity(128);
    let mut row = |name, number, when: &[Test], trap| rows.push(Row { name, number, when: when.to_vec(), trap });

    // The broker makes these, or explains what a mount or Landlock will refuse.
    let path = |at, flags, attribute, value| Alter(Subject::Path(at, flags), attribute, value);
    row("open", SYS_openat, &[has(2, WRITING)], Open(AT, Flags::Arg(2)));
    row("remove", SYS_unlinkat, &[], Remove(AT, Flags::Arg(2)));
    if rules.brokered {
        // Landlock does not govern these. Where the worktree is read-only, its mount does.
        for (name, number, attribute) in [
            ("chmod", SYS_fchmod, Mode), ("chown", SYS_fchown, Owner), ("xattr", SYS_fsetxattr, SetXattr), ("xattr", SYS_fremovexattr, RemoveXattr),
        ] {
            row(name, number, &[], Alter(Subject::Descriptor, attribute, 1));
        }
        for (request, size) in [(FS_IOC_SETFLAGS as u32, 4), (FS_IOC_FSSETXATTR, 28)] {
            row("chattr", SYS_ioctl, &[Is(1, request)], Alter(Subject::Descriptor, InodeFlags(size), 2));
        }
        for request in UNGOVERNED_REQUESTS {
            row("ioctl", SYS_ioctl, &[Is(1, request)], VOLUMES);
        }
        row("chattr", FILE_SETATTR, &[], Missing(ENOSYS));
        // A tool's own Landlock rules would not bind the broker, and so would silently not hold.
        if !rules.limits_programs {
            row("landlock", SYS_landlock_create_ruleset, &[], Missing(EOPNOTSUPP));
        }
    }
    row("open", SYS_openat2, &[], OpenHow);
    row("exec", SYS_execve, &[Not(5, keys.exec)], Exec(PATH));
    row("exec", SYS_execveat, &[], Exec(AT));
    row("mkdir", SYS_mkdirat, &[], MakeFolder(AT));
    row("mknod", SYS_mknodat, &[], MakeNode(AT));
    row("symlink", SYS_symlinkat, &[], Symlink(At(Some(1), 2)));
    row("link", SYS_linkat, &[], Link(AT, At(Some(2), 3), Flags::Arg(4)));
    row("rename", SYS_renameat, &[], Rename(AT, At(Some(2), 3), FOLLOW));
    row("rename", SYS_renameat2, &[], Rename(AT, At(Some(2), 3), Flags::Arg(4)));
    row("truncate", SYS_truncate, &[], Truncate(PATH));
    row("chmod", SYS_fchmodat, &[], path(AT, FOLLOW, Mode, 2));
    row("chmod", FCHMODAT2, &[], path(AT, Flags::Arg(3), Mode, 2));
    row("chown", SYS_fchownat, &[], path(AT, Flags::Arg(4), Owner, 2));
    row("touch", SYS_utimensat, &[Not(1, 0)], path(AT, Flags::Arg(3), Times(1), 2));
    row("xattr", SYS_setxattr, &[], path(PATH, FOLLOW, SetXattr, 1));
    row("xattr", SYS_lsetxattr, &[], path(PATH, NO_FOLLOW, SetXattr, 1));
    row("xattr", SYS_removexattr, &[], path(PATH, FOLLOW, RemoveXattr, 1));
    row("xattr", SYS_lremovexattr, &[], path(PATH, NO_FOLLOW, RemoveXattr, 1));
    row("xattr", SETXATTRAT, &[], path(AT, Flags::Arg(2), SetXattrArgs, 3));
    row("xattr", REMOVEXATTRAT, &[], path(AT, Flags::Arg(2), RemoveXattr, 3));
    row("connect", SYS_connect, &[], Connect);
    row("bind", SYS_bind, &[], Bind);
    #[cfg(target_arch = "x86_64")]
    {
        row("open", SYS_open, &[has(1, WRITING)], Open(PATH, Flags::Arg(1)));
        row("open", SYS_creat, &[], Open(PATH, Flags::Fixed(O_WRONLY | O_CREAT | O_TRUNC)));
        row("mkdir", SYS_mkdir, &[], MakeFolder(PATH));
        row("mknod", SYS_mknod, &[], MakeNode(PATH));
        row("symlink", SYS_symlink, &[], Symlink(At(None, 1)));
        row("link", SYS_link, &[], Link(PATH, At(None, 1), Flags::Fixed(0)));
        row("rename", SYS_rename, &[], Rename(PATH, At(None, 1), FOLLOW));
        row("remove", SYS_unlink, &[], Remove(PATH, FOLLOW));
        row("remove", SYS_rmdir, &[], Remove(PATH, Flags::Fixed(AT_REMOVEDIR)));
        row("chmod", SYS_chmod, &[], path(PATH, FOLLOW, Mode, 1));
        row("chown", SYS_chown, &[], path(PATH, FOLLOW, Owner, 1));
        row("chown", SYS_lchown, &[], path(PATH, NO_FOLLOW, Owner, 1));
        row("touch", SYS_utime, &[], path(PATH, FOLLOW, Times(0), 1));
        row("touch", SYS_utimes, &[], path(PATH, FOLLOW, Times(1000), 1));
        row("touch", SYS_futimesat, &[Not(1, 0)], path(AT, FOLLOW, Times(1000), 2));
    }

    // The broker has to know of these, to make the calls above as the kernel would.
    row("umask", SYS_umask, &[Not(5, keys.launch)], Umask);
    row("sigaction", SYS_rt_sigaction, &[Not(1, 0)], Handler);
    for request in [PTRACE_TRACEME, PTRACE_ATTACH, PTRACE_SEIZE] {
        row("ptrace", SYS_ptrace, &[Is(0, request as _)], Trace);
    }

    // Ways to change the cell's view of the host.
    for (name, number) in [
        ("mount", SYS_mount), ("umount", SYS_umount2), ("pivot_root", SYS_pivot_root), ("chroot", SYS_chroot),
        ("open_tree", SYS_open_tree), ("open_tree_attr", OPEN_TREE_ATTR), ("move_mount", SYS_move_mount),
        ("fsopen", SYS_fsopen), ("fspick", SYS_fspick), ("fsmount", SYS_fsmount), ("mount_setattr", SYS_mount_setattr),
        ("open_by_handle_at", SYS_open_by_handle_at),
    ] {
        row(name, number, &[], MOUNTING);
    }
    // A new user namespace would hand the capabilities back.
    row("clone", SYS_clone, &[has(0, NAMESPACE_FLAGS)], NAMESPACES);
    row("unshare", SYS_unshare, &[IsNot(0, 0), IsNot(0, CLONE_FS as u32), IsNot(0, CLONE_FILES as u32)], NAMESPACES);
    row("setns", SYS_setns, &[], NAMESPACES);
    // The other io_uring calls need a ring, and none can enter a cell.
    row("io_uring_setup", SYS_io_uring_setup, &[], RING);
    for (name, number) in [
        ("bpf", SYS_bpf), ("perf_event_open", SYS_perf_event_open), ("userfaultfd", SYS_userfaultfd), ("syslog", SYS_syslog),
        ("init_module", SYS_init_module), ("finit_module", SYS_finit_module), ("delete_module", SYS_delete_module),
        ("kexec_load", SYS_kexec_load), ("kexec_file_load", SYS_kexec_file_load),
    ] {
        row(name, number, &[], KERNEL);
    }
    for (name, number) in [("add_key", SYS_add_key), ("request_key", SYS_request_key), ("keyctl", SYS_keyctl)] {
        row(name, number, &[], KEYRING);
    }
    row("TIOCSTI", SYS_ioctl, &[Is(1, TIOCSTI as u32)], INJECTION);
    row("TIOCLINUX", SYS_ioctl, &[Is(1, TIOCLINUX as u32)], INJECTION);
    // A newer filter's listener would get this table's calls first, and could let them continue.
    let listener = [Is(0, SECCOMP_SET_MODE_FILTER), Masked(1, SECCOMP_FILTER_FLAG_NEW_LISTENER as u32, SECCOMP_FILTER_FLAG_NEW_LISTENER as u32)];
    row("seccomp", SYS_seccomp, &listener, Refuse("A cell already has its one seccomp listener."));

    // vsock ignores network namespaces, and rare families are rarely audited.
    row("socket", SYS_socket, &[Is(0, AF_VSOCK as u32)], Hypervisor);
    row("socket", SYS_socket, &[AF_UNIX, AF_INET, AF_INET6, AF_NETLINK].map(|family| IsNot(0, family as u32)), FAMILY);
    if rules.mediate_connect {
        // These send to any path without connecting. A raw Unix socket is a datagram socket.
        for (name, number) in [("socket", SYS_socket), ("socketpair", SYS_socketpair)] {
            for kind in [SOCK_DGRAM, SOCK_RAW] {
                row(name, number, &[Is(0, AF_UNIX as u32), Masked(1, 0xf, kind as u32)], DATAGRAM);
            }
        }
    }

    // A tool has the shim's uid, which is all that these ask for.
    row("setrlimit", SYS_setrlimit, &[Is(0, TAG_RESOURCE)], TAG);
    row("prlimit", SYS_prlimit64, &[Is(1, TAG_RESOURCE), Not(2, 0), Not(5, keys.launch)], TAG);
    row("prlimit", SYS_prlimit64, &[Is(0, 1), Not(2, 0)], SHIM);
    for (name, number) in [
        ("sched_setaffinity", SYS_sched_setaffinity), ("sched_setscheduler", SYS_sched_setscheduler),
        ("sched_setparam", SYS_sched_setparam), ("sched_setattr", SYS_sched_setattr),
    ] {
        row(name, number, &[Is(0, 1)], SHIM);
    }
    // Each can aim at process or group 1, or at all of a user's processes.
    for (name, number, whole_user) in [("setpriority", SYS_setpriority, 2), ("ioprio_set", SYS_ioprio_set, 3)] {
        row(name, number, &[Is(1, 1)], SHIM);
        row(name, number, &[Is(0, whole_user)], SHIM);
    }

    if !rules.spawn {
        row("fork", SYS_clone, &[Masked(0, CLONE_THREAD as u32, 0), Not(2, keys.launch)], Spawn);
        #[cfg(target_arch = "x86_64")]
        for number in [SYS_fork, SYS_vfork] {
            row("fork", number, &[], Spawn);
        }
    }
    rows
}
