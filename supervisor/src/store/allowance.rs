//! Bounds what one user adds to the trail in an hour.
//!
//! Past the allowance, the details of runs are counted and not recorded. A run's start and end are
//! never folded, so well past it new runs are refused.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use pinfold_protocol::api::{Code, Error, EventKind};
use serde_json::json;

use super::{Event, Subject};

const PERIOD: Duration = Duration::from_secs(3600);
const MOST_BYTES: u64 = 256 << 20;
/// On a small file system, the allowance is its size divided by this.
const SHARES_OF_A_DISK: u64 = 64;
/// What belongs to a class, such as a push, goes on to this multiple, so reads cannot crowd it out.
const FOR_CLASSES: u64 = 2;
/// At this multiple, runs and requests for approval are refused.
const FOR_RUNS: u64 = 4;

pub(super) struct Allowance {
    bytes: u64,
    /// For each user: when their hour began, and the bytes since then.
    spent: HashMap<u32, (Instant, u64)>,
    /// Counts that are not yet in the trail, by user and run.
    folded: HashMap<(u32, Option<i64>), (Subject, u64)>,
}

fn note(run: Option<i64>, (subject, events): (Subject, u64)) -> Event {
    let why = "the user is over the trail's hourly allowance";
    let detail = json!({ "events": events, "why": why });
    Event::new(EventKind::Folded, &subject, &detail).of_run(run)
}

impl Allowance {
    /// Takes the size of the state's file system, which is 0 where that has no limit.
    pub fn for_disk(size: u64) -> Self {
        Self {
            bytes: match size {
                0 => MOST_BYTES,
                size => MOST_BYTES.min(size / SHARES_OF_A_DISK),
            },
            spent: HashMap::new(),
            folded: HashMap::new(),
        }
    }

    fn spent(&mut self, uid: u32) -> &mut (Instant, u64) {
        let fresh = (Instant::now(), 0);
        let spent = self.spent.entry(uid).or_insert(fresh);
        if fresh.0 - spent.0 >= PERIOD {
            *spent = fresh;
        }
        spent
    }

    pub fn charge(&mut self, uid: u32, bytes: u64) {
        self.spent(uid).1 += bytes;
    }

    /// Charges for an event that can wait, or else counts it as folded and returns false.
    pub fn admit(&mut self, event: &Event) -> bool {
        use EventKind::{Denial, Program, Request, RunRefused};
        let most = match (event.kind, event.rule) {
            (Program | Request | Denial | RunRefused, None) => self.bytes,
            (Program | Request | Denial | RunRefused, Some(_)) => FOR_CLASSES * self.bytes,
            _ => u64::MAX,
        };
        let uid = event.subject.uid;
        if self.spent(uid).1 < most {
            self.charge(uid, event.size());
            return true;
        }
        // A count without a run may gather events of several spaces.
        let subject = || match event.run {
            Some(_) => event.subject.clone(),
            None => Subject {
                uid,
                ..Subject::default()
            },
        };
        let folded = self.folded.entry((uid, event.run));
        folded.or_insert_with(|| (subject(), 0)).1 += 1;
        false
    }

    /// Whether the user may begin something whose events cannot be folded.
    pub fn check(&mut self, uid: u32) -> Result<(), Error> {
        let (began, spent) = *self.spent(uid);
        if spent < FOR_RUNS * self.bytes {
            return Ok(());
        }
        Err(Code::OVER_QUOTA.because(format_args!(
            "you have added {} KiB to the trail within an hour, the most that one user may; try again in {} min",
            spent >> 10,
            PERIOD.saturating_sub(began.elapsed()).as_secs() / 60 + 1
        )))
    }

    /// The `folded` event for one run, if it needs one.
    pub fn take_folded_of(&mut self, uid: u32, run: Option<i64>) -> Option<Event> {
        Some(note(run, self.folded.remove(&(uid, run))?))
    }

    pub fn take_folded(&mut self) -> impl Iterator<Item = Event> {
        self.folded
            .drain()
            .map(|((_, run), count)| note(run, count))
    }
}
