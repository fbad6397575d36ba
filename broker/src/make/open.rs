//! Opening and truncating.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use pinfold_policy::change::{Action, Node};
use pinfold_protocol::syscalls::{At, Flags};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::process::Signal;

use super::{lost, replace};
use crate::call::Call;
use crate::explain::{self, Need};
use crate::judge::{self, Allowed, Named};
use crate::place::{Found, Last, Place, stat_of, unprivileged};
use crate::sys::{self, Answer};
use crate::{deletion, held};

/// Every flag that the kernel knows. `open` ignores any other, and `openat2` refuses it.
const KNOWN_FLAGS: u32 = 0o37777703;
/// What a process may write in its own folder of `/proc`.
const OWN_SETTINGS: [&str; 5] = [
    "comm",
    "oom_score_adj",
    "oom_adj",
    "coredump_filter",
    "clear_refs",
];

#[derive(Clone, Copy)]
struct Opening {
    flags: OFlags,
    mode: Mode,
    /// Landlock would judge the call itself, whatever its arguments are by then.
    may_continue: bool,
}

impl Opening {
    fn has(self, flags: OFlags) -> bool {
        self.flags.contains(flags)
    }

    fn is_exclusive(self) -> bool {
        self.has(OFlags::CREATE | OFlags::EXCL)
    }

    fn writes(self) -> bool {
        self.flags
            .intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC)
    }

    fn changes(self, kind: FileType) -> bool {
        self.writes() && matches!(kind, FileType::RegularFile | FileType::Fifo)
    }

    /// Landlock's right to truncate is not used, so it would let this through.
    fn truncates_unwritten(self) -> bool {
        self.has(OFlags::TRUNC)
            && ![OFlags::WRONLY, OFlags::RDWR].contains(&(self.flags & OFlags::ACCMODE))
    }

    /// The kernel's own verdict on the flags, which it gives before it looks at a path.
    fn check(self, limits: ResolveFlags) -> Result<()> {
        match rustix::fs::openat2(CWD, "", self.flags, self.mode, limits) {
            Err(Errno::NOENT) => Ok(()),
            other => other.map(drop),
        }
    }
}

pub fn open(call: &Call, at: At, flags: Flags) -> Result<Answer> {
    let mode = call.argument(if let Flags::Arg(index) = flags {
        index + 1
    } else {
        at.1 + 1
    });
    let flags = OFlags::from_bits_retain(flags.of(&call.tool.call.args) as u32 & KNOWN_FLAGS);
    if flags.contains(OFlags::PATH) {
        return Ok(Answer::Continue);
    }
    let makes = flags.contains(OFlags::CREATE) || flags.contains(OFlags::TMPFILE);
    let mut opening = Opening {
        flags,
        mode: Mode::from_raw_mode(if makes { mode as u32 & 0o7777 } else { 0 }),
        may_continue: false,
    };
    opening.may_continue = !opening.truncates_unwritten();
    if flags.intersects(OFlags::TMPFILE) {
        opening.check(ResolveFlags::empty())?;
    }
    match Named::read(call, at) {
        Ok(named) => open_named(call, &named, opening),
        Err(errno) if opening.may_continue => lost(call, errno),
        Err(errno) => Err(errno),
    }
}

/// The flags of `openat2` could change once they have been read, into ones that truncate. So it
/// continues only where nothing but a read-only mount has anything of the host's.
pub fn open_how(call: &Call) -> Result<Answer> {
    let [flags, mode, limits] = call.tool.extensible(call.argument(2), call.argument(3))?;
    let (Ok(flags), Ok(mode @ ..=0o7777)) = (u32::try_from(flags), u32::try_from(mode)) else {
        return Err(Errno::INVAL);
    };
    let mut opening = Opening {
        flags: OFlags::from_bits_retain(flags),
        mode: Mode::from_raw_mode(mode),
        may_continue: false,
    };
    opening.may_continue = !call.posture().seccomp.brokered && !opening.truncates_unwritten();
    let limits = ResolveFlags::from_bits_retain(limits);
    opening.check(limits)?;
    // `RESOLVE_CACHED` only asks not to wait.
    let named = Named {
        limits: limits - ResolveFlags::CACHED,
        ..Named::read(call, At(Some(0), 1))?
    };
    open_named(call, &named, opening)
}

fn open_named(call: &Call, named: &Named, opening: Opening) -> Result<Answer> {
    let last = match opening.is_exclusive() {
        true => Last::Name,
        false => Last::following(!opening.has(OFlags::NOFOLLOW)),
    };
    if opening.has(OFlags::CREATE) && named.text.ends_with(b"/") {
        return named
            .locate(call, Last::Name)
            .map_or_else(Err, |_| Err(Errno::ISDIR));
    }
    loop {
        let located = if opening.has(OFlags::CREATE) {
            named.locate_new(call, last)
        } else {
            named.locate(call, last)
        };
        let (place, found) = match located {
            Err(errno) if opening.may_continue => return lost(call, errno),
            located => located?,
        };
        match open_place(call, &place, found, opening) {
            // Something has taken the name since it was looked at.
            Err(Errno::EXIST) if !opening.is_exclusive() => call.locks.release(),
            done => return done,
        }
    }
}

/// `found` is nothing for an exclusive call, which has no need to look.
fn open_place(
    call: &Call,
    place: &Place,
    found: Option<Found>,
    opening: Opening,
) -> Result<Answer> {
    let kind = found.map(|found| found.kind);
    if opening.has(OFlags::TMPFILE) {
        return open_unnamed(call, place, opening);
    }
    let need = match opening.has(OFlags::CREATE) {
        true if opening.is_exclusive() => Need::New,
        true => Need::Any,
        false => Need::Existing,
    };
    let changes = match kind {
        None => opening.has(OFlags::CREATE),
        Some(kind) => opening.changes(kind),
    };
    if changes && let Some(file) = open_own_setting(call, &place.path, opening) {
        return hand_over(call, file, opening, false);
    }
    // A file that the tool has open may lie in the worktree, where Landlock would refuse to open it again.
    let is_brokered = judge::is_brokered(call, place)
        || place.is_nameless()
            && call.posture().seccomp.brokered
            && found.is_none_or(|it| it.kind == FileType::RegularFile || is_named_fifo(place, it));
    if !is_brokered {
        let is_refused = changes && explain::by_mounts(call, place, need);
        if opening.may_continue {
            if matches!(kind, Some(FileType::Fifo)) {
                call.broker.tracer.may_block(&call.tool.call);
            }
            return Ok(Answer::Continue);
        } else if is_refused {
            return Err(explain::obstacle(call, place, need).unwrap_or(Errno::ROFS));
        }
    }
    let action = if opening.is_exclusive() {
        Action::Create
    } else {
        Action::Write
    };
    let allowed = match changes && is_brokered && !place.is_dots() {
        true => judge::change(call, place, Node::File, action, need)?,
        false => Allowed::Make,
    };
    match allowed {
        Allowed::Hold(_) if place.has_slash() => Err(Errno::NOTDIR),
        Allowed::Hold(kind) => {
            let mode = opening.mode - call.tool.take_umask()?;
            let give = |file, is_new: bool| hand_over(call, file, opening, !is_new);
            held::open(call, place, kind, opening.flags - OFlags::TRUNC, mode, give)
        }
        _ if changes && found.is_none() => create(call, place, opening),
        _ => {
            _ = changes && held::removals::take(call, &place.path);
            reopen(call, place, opening, changes)
        }
    }
}

fn is_named_fifo(place: &Place, found: Found) -> bool {
    const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;
    found.kind == FileType::Fifo
        && rustix::fs::fstatfs(&place.folder).is_ok_and(|it| it.f_type != PIPEFS_MAGIC)
}

fn create(call: &Call, place: &Place, opening: Opening) -> Result<Answer> {
    if place.has_slash() {
        return Err(Errno::ISDIR);
    }
    call.tool.take_umask()?;
    deletion::before_naming(call, place)?;
    let flags = opening.flags | OFlags::EXCL | OFlags::CLOEXEC;
    let make =
        |name: &std::ffi::OsString| rustix::fs::openat(&place.folder, name, flags, opening.mode);
    if held::removals::take(call, &place.path) {
        return replace(&place.folder, &place.name, |name| {
            hand_over(call, make(name)?, opening, false)
        });
    }
    let file = make(&place.name)?;
    call.tool.note_made(&place.path);
    deletion::note_made(call, &place.path, || stat_of(&file).map(Some));
    // The kernel takes the descriptor's number first, and so makes no file when it has none to give.
    let id = |file: &OwnedFd| stat_of(file).map(|found| found.id).ok();
    let number = give(call, &file, opening).inspect_err(|_| {
        if place
            .found()
            .is_ok_and(|now| now.map(|now| now.id) == id(&file))
        {
            _ = rustix::fs::unlinkat(&place.folder, &place.name, AtFlags::empty());
        }
    })?;
    Ok(Answer::Return(number))
}

/// `O_TMPFILE`. Whatever name the file gets later is judged then.
fn open_unnamed(call: &Call, place: &Place, opening: Opening) -> Result<Answer> {
    let inside = Place {
        folder: place.handle()?,
        name: "(unnamed)".into(),
        path: place.path.join("(unnamed)"),
    };
    if !judge::is_brokered(call, place) {
        _ = !place.is_nameless() && explain::by_mounts(call, &inside, Need::New);
        if opening.may_continue {
            return Ok(Answer::Continue);
        }
    }
    call.tool.take_umask()?;
    let file = rustix::fs::openat(
        &inside.folder,
        ".",
        opening.flags | OFlags::CLOEXEC,
        opening.mode,
    )?;
    deletion::note_made(call, &place.path, || stat_of(&file).map(Some));
    hand_over(call, file, opening, false)
}

/// Opens what exists. That can block, so it goes through a handle, with no lock held.
fn reopen(call: &Call, place: &Place, opening: Opening, is_judged: bool) -> Result<Answer> {
    const TERMINAL: u64 = 5 << 8;
    let handle = match place.handle() {
        // It has just been removed, so the call starts again and makes it.
        Err(Errno::NOENT) if opening.has(OFlags::CREATE) && !place.is_nameless() => {
            return Err(Errno::EXIST);
        }
        handle => handle?,
    };
    call.locks.release();
    let stat = rustix::fs::fstat(&handle)?;
    let kind = FileType::from_raw_mode(stat.st_mode);
    let mut flags = (opening.flags - OFlags::CREATE - OFlags::NOFOLLOW - OFlags::TRUNC)
        | OFlags::NOCTTY
        | OFlags::CLOEXEC;
    match kind {
        // A file has taken the name since it was looked at, so the call starts again and is judged.
        _ if opening.changes(kind) && !is_judged => return Err(Errno::EXIST),
        _ if opening.has(OFlags::DIRECTORY) && kind != FileType::Directory => {
            return Err(Errno::NOTDIR);
        }
        // The kernel hands no such handle to another process. One for reading serves as well.
        FileType::Directory | FileType::RegularFile if opening.has(OFlags::PATH) => {
            flags -= OFlags::PATH
        }
        FileType::CharacterDevice if opening.truncates_unwritten() && stat.st_rdev == TERMINAL => {
            return Err(Errno::INVAL);
        }
        // The caller falls back to `openat`, as it does on an older kernel. `/dev/tty` would be the broker's own.
        _ if opening.has(OFlags::PATH)
            || kind == FileType::CharacterDevice && stat.st_rdev == TERMINAL =>
        {
            return Err(Errno::NOSYS);
        }
        // It empties nothing, but takes the right to write.
        FileType::Fifo | FileType::Socket => flags |= opening.flags & OFlags::TRUNC,
        FileType::Symlink if opening.has(OFlags::NOFOLLOW) => return Err(Errno::LOOP),
        FileType::Symlink => return Err(Errno::EXIST),
        FileType::Directory if opening.flags.intersects(OFlags::CREATE | OFlags::TRUNC) => {
            return Err(Errno::ISDIR);
        }
        _ => {}
    }
    let (folder, name) = call.broker.processes.link_to(&handle);
    let open = || rustix::fs::openat(folder, &name, flags, Mode::empty());
    let file = match kind {
        FileType::Fifo if !opening.has(OFlags::NONBLOCK) => {
            call.broker
                .tracer
                .interruptibly(&call.tool, &call.broker.listener, open)
        }
        _ if place.path.starts_with("/proc") => unprivileged(open),
        _ => open(),
    };
    match file {
        Err(Errno::ACCESS) if opening.has(OFlags::PATH) => Err(Errno::NOSYS),
        file => hand_over(call, file?, opening, kind == FileType::RegularFile),
    }
}

fn give(call: &Call, file: &OwnedFd, opening: Opening) -> Result<i32> {
    call.broker
        .listener
        .add_descriptor(&call.tool.call, file.as_fd(), opening.has(OFlags::CLOEXEC))
}

/// The tool may have no descriptor to spare, so nothing is truncated before it has this one.
fn hand_over(call: &Call, file: OwnedFd, opening: Opening, may_truncate: bool) -> Result<Answer> {
    let truncates = may_truncate && opening.has(OFlags::TRUNC);
    let writer = (truncates && opening.truncates_unwritten())
        .then(|| open_to_write(call, &file))
        .transpose()?;
    let number = give(call, &file, opening)?;
    if truncates {
        rustix::fs::ftruncate(writer.unwrap_or(file), 0)?;
    }
    Ok(Answer::Return(number))
}

fn open_to_write(call: &Call, handle: &OwnedFd) -> Result<OwnedFd> {
    let (folder, name) = call.broker.processes.link_to(handle);
    rustix::fs::openat(
        folder,
        name,
        OFlags::WRONLY | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

/// The cell's `/proc` is read-only, so a process's own settings are opened through the host's.
fn open_own_setting(call: &Call, path: &Path, opening: Opening) -> Option<OwnedFd> {
    let parts: Vec<&str> = path.to_str()?.strip_prefix("/proc/")?.split('/').collect();
    let (processes, status) = (&call.broker.processes, call.tool.status());
    let process = status.number("Tgid:")?;
    let is_named = |word: &str, id: i32| {
        processes
            .status(id)
            .number("NSpid:")
            .is_some_and(|known| known.to_string() == word)
    };
    let file = match parts[..] {
        [own, name] if is_named(own, process) => format!("{process}/{name}"),
        [own, "task", thread, name] if is_named(own, process) => {
            format!(
                "{process}/task/{}/{name}",
                processes
                    .threads(process)
                    .into_iter()
                    .find(|id| is_named(thread, *id))?
            )
        }
        _ => return None,
    };
    OWN_SETTINGS.contains(parts.last()?).then_some(())?;
    rustix::fs::openat(
        &processes.proc,
        file,
        opening.flags & (OFlags::ACCMODE | OFlags::APPEND) | OFlags::CLOEXEC,
        Mode::empty(),
    )
    .ok()
}

/// Never continues, as Landlock's right to truncate is not used.
pub fn truncate(call: &Call, at: At) -> Result<Answer> {
    let length = call.argument(at.1 + 1);
    if (length as i64) < 0 {
        return Err(Errno::INVAL);
    }
    let (place, found) = Named::read(call, at)?.locate(call, Last::Follow)?;
    let mut handle = place.handle()?;
    match stat_of(&handle)?.kind {
        FileType::RegularFile => {}
        FileType::Directory => return Err(Errno::ISDIR),
        _ => return Err(Errno::INVAL),
    }
    if let Allowed::Hold(kind) =
        judge::change(call, &place, Node::File, Action::Write, Need::Existing)?
    {
        handle = held::edit(call, &place, kind)?;
    } else {
        call.locks.release();
    }
    let file = open_to_write(call, &handle)?;
    let (_, most) = sys::hard_and_soft_limit(call.tool.call.thread, libc::RLIMIT_FSIZE as _)?;
    if length > most && found.is_some_and(|found| length > found.size) {
        call.tool.signal(Signal::XFSZ)?;
        return Err(Errno::FBIG);
    }
    rustix::fs::ftruncate(file, length).map(|()| Answer::DONE)
}
