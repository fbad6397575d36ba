//! Tells a stalled supervisor from a tool that chooses to go on.
//!
//! Signals and the timeout reach a tool only through the supervisor. So when the caller wants the
//! run to end, the command sends a probe, which a working supervisor answers at once.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

/// How long a supervisor may be silent after a probe.
pub const PATIENCE: Duration = Duration::from_secs(3);
/// The time between probes, once the timeout has passed.
const INTERVAL: Duration = Duration::from_secs(1);

/// Why the caller wants the run to end.
#[derive(Clone, Copy)]
pub enum Cause {
    Signal(Signal),
    Timeout,
}

pub struct Watchdog {
    /// When the timeout calls for the next probe.
    next_probe: Option<Instant>,
    /// Probes that have been sent and not answered.
    unanswered: usize,
    /// While there are any: why, and when the command gives up.
    deadline: Option<(Cause, Instant)>,
}

impl Watchdog {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self {
            next_probe: timeout.and_then(|time| Instant::now().checked_add(time)),
            unanswered: 0,
            deadline: None,
        }
    }

    /// How long the command may sleep.
    pub fn time_left(&self) -> Option<Duration> {
        let deadline = self.deadline.map(|(_, deadline)| deadline);
        let next = deadline.or(self.next_probe)?;
        Some(next.saturating_duration_since(Instant::now()))
    }

    pub fn is_probe_due(&self) -> bool {
        self.deadline.is_none() && self.time_left() == Some(Duration::ZERO)
    }

    pub fn probed(&mut self, cause: Cause) {
        self.unanswered += 1;
        self.deadline
            .get_or_insert((cause, Instant::now() + PATIENCE));
    }

    /// The supervisor has sent or read something. An answer may be on its way behind a tool's output.
    pub fn heard(&mut self) {
        if let Some((_, deadline)) = &mut self.deadline {
            *deadline = Instant::now() + PATIENCE;
        }
    }

    pub fn answered(&mut self) {
        self.unanswered = self.unanswered.saturating_sub(1);
        if self.unanswered == 0 {
            self.deadline = None;
            self.next_probe = self
                .next_probe
                .map(|due| due.max(Instant::now() + INTERVAL));
        }
    }

    /// The cause of a probe that the supervisor has let lapse.
    pub fn lapsed(&self) -> Option<Cause> {
        let (cause, deadline) = self.deadline?;
        (Instant::now() >= deadline).then_some(cause)
    }
}
