//! Lets a stream of small writes gather, as waking for each would take a core from the tool.

use std::time::{Duration, Instant};

use rustix::event::Timespec;

/// After this many small pieces in quick succession, the relay pauses between them.
const STREAK: u32 = 32;
const QUICK: Duration = Duration::from_micros(250);
const PAUSE: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 1_000_000,
};
/// More than this in a pause could soon fill the pipe.
const SMALL: usize = 16 << 10;

pub struct Pace {
    streak: u32,
    last: Instant,
    last_size: usize,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            streak: 0,
            last: Instant::now(),
            last_size: 0,
        }
    }

    pub fn pause(&self) -> Option<Timespec> {
        (self.streak >= STREAK).then_some(PAUSE)
    }

    /// Takes the number of bytes that were just relayed.
    pub fn note(&mut self, moved: usize) {
        let goes_on = match self.pause() {
            // A pause that gathered nothing more is holding up a dialogue.
            Some(_) => moved > 2 * self.last_size,
            None => {
                self.last_size = moved;
                self.last.elapsed() < QUICK
            }
        };
        self.streak = if goes_on && moved < SMALL {
            self.streak.saturating_add(1)
        } else {
            0
        };
        self.last = Instant::now();
    }
}
