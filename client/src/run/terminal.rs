//! The caller's terminal, mirrored to the cell's own.

use std::io::IsTerminal;
use std::os::fd::BorrowedFd;

use pinfold_client::protocol::{Modes, Terminal};
use pinfold_policy::OsText;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, SpecialCodeIndex, Termios};

const CTRL_D: u8 = 4;
/// The value of a special key that is turned off.
const DISABLED: u8 = 0;
/// The most input that a terminal holds.
const MOST_TYPED: usize = 4096;

pub struct Screen {
    out: BorrowedFd<'static>,
    /// Standard input, if it is a terminal that has not been hung up. A tool gets no other keys.
    keyboard: Option<BorrowedFd<'static>>,
    /// The run has the terminal to itself, so the cell's does the echoing and Ctrl-C.
    is_whole: bool,
    /// Otherwise, how the tool has set the cell's.
    wanted: Modes,
    /// What to go back to, while the terminal is set for the tool.
    saved: Option<Termios>,
    /// What was typed before the terminal became raw, and is still to be passed on.
    typed_ahead: Vec<u8>,
}

fn is_foreground(terminal: BorrowedFd) -> bool {
    termios::tcgetpgrp(terminal)
        .ok()
        .is_none_or(|group| group == rustix::process::getpgrp())
}

fn edits_lines(terminal: BorrowedFd) -> bool {
    termios::tcgetattr(terminal).is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON))
}

/// Reads the finished lines of a terminal that is about to become raw. It keeps a Ctrl-D as a mark
/// in its buffer, which a raw read would give as NUL.
fn finished_lines(keyboard: BorrowedFd, modes: &Termios) -> Vec<u8> {
    let mut typed = Vec::new();
    // From here on a Ctrl-D is an ordinary byte, so none can slip in after the last read.
    let mut unmarked = modes.clone();
    unmarked.special_codes[SpecialCodeIndex::VEOF] = DISABLED;
    if !modes.local_modes.contains(LocalModes::ICANON)
        || termios::tcsetattr(keyboard, OptionalActions::Now, &unmarked).is_err()
    {
        return typed;
    }
    let has_line = || {
        let mut fds = [PollFd::from_borrowed_fd(keyboard, PollFlags::IN)];
        poll(&mut fds, Some(&Default::default())).is_ok() && fds[0].revents() == PollFlags::IN
    };
    let mut line = [0; MOST_TYPED];
    while typed.len() < MOST_TYPED
        && has_line()
        && let Ok(count) = rustix::io::read(keyboard, &mut line)
    {
        typed.extend(&line[..count]);
        if !line[..count].ends_with(b"\n") {
            typed.push(CTRL_D);
        }
    }
    typed
}

impl Screen {
    /// `None` if no stream is a terminal.
    pub fn find() -> Option<Self> {
        let out = [stdout(), stderr(), stdin()]
            .into_iter()
            .find(IsTerminal::is_terminal)?;
        let mut screen = Self {
            out,
            keyboard: Some(stdin()).filter(IsTerminal::is_terminal),
            is_whole: stdin().is_terminal() && stdout().is_terminal() && is_foreground(stdin()),
            wanted: Modes::USUAL,
            saved: None,
            typed_ahead: Vec::new(),
        };
        screen.take_over();
        Some(screen)
    }

    pub fn describe(&self) -> Terminal {
        let (rows, columns) =
            termios::tcgetwinsize(self.out).map_or((24, 80), |size| (size.ws_row, size.ws_col));
        Terminal {
            rows,
            columns,
            plain: !self.is_whole,
        }
    }

    pub fn is_raw(&self) -> bool {
        self.is_whole && self.saved.is_some()
    }

    /// As when the tool asks for a password, or for a single key.
    pub fn want(&mut self, modes: Modes) {
        self.restore();
        self.wanted = modes;
        self.take_over();
    }

    pub fn take_over(&mut self) {
        if (self.is_whole || self.wanted != Modes::USUAL && self.keys().is_some())
            && self.saved.is_none()
            && let Some(keyboard) = self.keyboard.filter(|keyboard| is_foreground(*keyboard))
            && let Ok(saved) = termios::tcgetattr(keyboard)
        {
            let mut modes = saved.clone();
            if self.is_whole {
                self.typed_ahead.extend(finished_lines(keyboard, &saved));
                modes.make_raw();
            } else {
                modes.local_modes.set(LocalModes::ECHO, self.wanted.echo);
                modes.local_modes.set(LocalModes::ICANON, self.wanted.lines);
                modes
                    .input_modes
                    .set(InputModes::ICRNL, self.wanted.newlines);
            }
            self.saved = termios::tcsetattr(keyboard, OptionalActions::Drain, &modes)
                .ok()
                .map(|()| saved);
        }
    }

    /// Raw modes, or those that [`finished_lines`] sets on the way there.
    fn may_be_another_runs(&self, modes: &Termios) -> bool {
        !modes.local_modes.contains(LocalModes::ICANON)
            || self.is_whole && modes.special_codes[SpecialCodeIndex::VEOF] == DISABLED
    }

    pub fn restore(&mut self) {
        if let (Some(saved), Some(keyboard)) = (self.saved.take(), self.keyboard)
            // Modes that another run had set must not outlast it.
            && (!self.may_be_another_runs(&saved) || !edits_lines(keyboard))
        {
            _ = termios::tcsetattr(keyboard, OptionalActions::Drain, &saved);
        }
    }

    /// The keyboard, unless the shell has it, or another program of the pipeline.
    pub fn keys(&self) -> Option<BorrowedFd<'static>> {
        self.keyboard
            .filter(|keys| self.saved.is_some() || is_foreground(*keys) && edits_lines(*keys))
    }

    /// What [`Self::take_over`] found waiting. It comes before anything that [`Self::read`] gives.
    pub fn typed_ahead(&mut self) -> Option<OsText> {
        let typed = std::mem::take(&mut self.typed_ahead);
        (!typed.is_empty()).then(|| OsText::from_bytes(typed))
    }

    /// What was typed, and whether that was the end of the input.
    pub fn read(&mut self) -> Option<(OsText, bool)> {
        let (mut typed, keys) = ([0; MOST_TYPED], self.keys()?);
        let count = match rustix::io::read(keys, &mut typed) {
            Err(rustix::io::Errno::AGAIN) => return None,
            read => read,
        };
        // After a Ctrl-D more can be typed.
        if count.is_err() || (count == Ok(0) && !edits_lines(keys)) {
            self.restore();
            self.keyboard = None;
        }
        let count = count.unwrap_or(0);
        Some((OsText::from_bytes(&typed[..count]), count == 0))
    }

    pub fn show(&self, bytes: &[u8]) {
        _ = super::relay::write_all(self.out, bytes);
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.restore();
    }
}
