//! The caller's terminal, mirrored to the cell's own.

use std::io::IsTerminal;
use std::os::fd::BorrowedFd;

use pinfold_client::protocol::{Modes, Terminal};
use pinfold_policy::OsText;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, Termios};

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
}

fn is_foreground(terminal: BorrowedFd) -> bool {
    termios::tcgetpgrp(terminal)
        .ok()
        .is_none_or(|group| group == rustix::process::getpgrp())
}

fn edits_lines(terminal: BorrowedFd) -> bool {
    termios::tcgetattr(terminal).is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON))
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

    pub fn restore(&mut self) {
        if let (Some(saved), Some(keyboard)) = (self.saved.take(), self.keyboard)
            // Modes that another run had set must not outlast it.
            && (saved.local_modes.contains(LocalModes::ICANON) || !edits_lines(keyboard))
        {
            _ = termios::tcsetattr(keyboard, OptionalActions::Drain, &saved);
        }
    }

    /// The keyboard, unless the shell has it, or another program of the pipeline.
    pub fn keys(&self) -> Option<BorrowedFd<'static>> {
        self.keyboard
            .filter(|keys| self.saved.is_some() || is_foreground(*keys) && edits_lines(*keys))
    }

    /// What was typed, and whether that was the end of the input.
    pub fn read(&mut self) -> Option<(OsText, bool)> {
        let (mut typed, keys) = ([0; 4096], self.keys()?);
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
