//! Tells in one system call that nothing near any witness has changed, which spares a warm run
//! from looking at each. It only ever says that; when something stirs, the witnesses decide.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags as On};

use super::files::Witness;

/// Watches come out of an allowance that the user's other programs share.
const MOST_WATCHES: i32 = 4096;

/// ext4, XFS, Btrfs, F2FS, ZFS, tmpfs and overlays. Others can change with no word from this kernel.
const LOCAL: [u32; 7] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0x0102_1994,
    0x794c_7630,
];

pub struct Quiet {
    events: OwnedFd,
    mount_table: File,
    spell: u64,
    newest_watch: i32,
}

impl Quiet {
    pub fn new() -> io::Result<Self> {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        Ok(Self {
            events,
            mount_table: File::open("/proc/self/mountinfo")?,
            spell: 0,
            newest_watch: 0,
        })
    }

    pub fn is_full(&self) -> bool {
        self.newest_watch >= MOST_WATCHES
    }

    /// Says whether every change to these will be noticed from now on.
    pub fn watch(&mut self, witnesses: &[Witness]) -> bool {
        let itself = On::ATTRIB | On::MOVE_SELF | On::DELETE_SELF | On::DONT_FOLLOW | On::MASK_ADD;
        let content = On::CREATE | On::DELETE | On::MOVED_FROM | On::MOVED_TO;
        let mut wanted = BTreeMap::<&Path, On>::new();
        for witness in witnesses {
            let path = witness.path();
            let own = if path.is_dir() { content } else { On::MODIFY };
            *wanted.entry(path).or_insert(itself) |= if witness.whole { own } else { itself };
            // Only its parent tells at once of the removal of a folder that a cell has mounted.
            path.ancestors()
                .skip(1)
                .for_each(|folder| *wanted.entry(folder).or_insert(itself) |= On::DELETE);
        }
        // Parents come first, so no folder can be swapped unnoticed while what is in it gets its watch.
        wanted.into_iter().all(|(path, on)| {
            let is_local =
                rustix::fs::statfs(path).is_ok_and(|found| LOCAL.contains(&(found.f_type as u32)));
            let watch = inotify::add_watch(&self.events, path, on);
            self.newest_watch = self.newest_watch.max(watch.unwrap_or(0));
            is_local && watch.is_ok()
        })
    }

    /// A number that stays the same for as long as nothing stirs.
    pub fn spell(&mut self) -> u64 {
        let mut fds = [
            PollFd::new(&self.events, PollFlags::IN),
            PollFd::new(&self.mount_table, PollFlags::PRI),
        ];
        if poll(&mut fds, Some(&Default::default())) != Ok(0) {
            self.spell += 1;
            // What is left unread only ends the next spell too.
            _ = rustix::io::read(&self.events, &mut [0; 16 << 10]);
        }
        self.spell
    }
}
