//! The caller's terminal, mirrored to the cell's own.

use std::io::IsTerminal;
use std::os::fd::BorrowedFd;

use pinfold_client::protocol::Terminal;
use pinfold_policy::OsText;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};

pub struct Screen {
    out: BorrowedFd<'static>,
    has_keys: bool,
    /// The run has the terminal to itself, so the cell's does the echoing and Ctrl-C.
    is_whole: bool,
    /// Set while the terminal is raw.
    saved: Option<Termios>,
}

fn is_foreground() -> bool {
    termios::tcgetpgrp(stdin()).ok().is_none_or(|group| group == rustix::process::getpgrp())
}

impl Screen {
    /// `None` if no stream is a terminal.
    pub fn find() -> Option<Self> {
        let out = [stdout(), stderr(), stdin()].into_iter().find(IsTerminal::is_terminal)?;
        let has_keys = stdin().is_terminal();
        let mut screen = Self {
            out,
            has_keys,
            is_whole: has_keys && stdout().is_terminal() && is_foreground(),
            saved: None,
        };
        screen.take_over();
        Some(screen)
    }

    pub fn describe(&self) -> Terminal {
        let (rows, columns) =
            termios::tcgetwinsize(self.out).map_or((24, 80), |size| (size.ws_row, size.ws_col));
        Terminal { rows, columns, plain: !self.is_whole }
    }

    pub fn is_raw(&self) -> bool {
        self.saved.is_some()
    }

    pub fn take_over(&mut self) {
        if self.is_whole
            && !self.is_raw()
            && is_foreground()
            && let Ok(saved) = termios::tcgetattr(stdin())
        {
            let mut raw = saved.clone();
            raw.make_raw();
            self.saved =
                termios::tcsetattr(stdin(), OptionalActions::Drain, &raw).ok().map(|()| saved);
        }
    }

    pub fn restore(&mut self) {
        if let Some(saved) = self.saved.take() {
            _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &saved);
        }
    }

    /// The keyboard, unless the shell has it, or a pager further down the pipeline.
    pub fn keys(&self) -> Option<BorrowedFd<'static>> {
        let is_free = || {
            is_foreground()
                && termios::tcgetattr(stdin())
                    .is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON))
        };
        (self.has_keys && (self.is_raw() || is_free())).then(stdin)
    }

    /// What was typed, and whether that was the end of the input.
    pub fn read(&mut self) -> Option<(OsText, bool)> {
        let mut typed = [0; 4096];
        let count = match rustix::io::read(self.keys()?, &mut typed) {
            Err(rustix::io::Errno::AGAIN) => return None,
            read => read.unwrap_or(0),
        };
        self.has_keys = count > 0;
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
