//! What happened in one cell, by run: denials for the report, and events for the trail.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pinfold_policy::{Denial, Redactor, Rule};
use pinfold_protocol::api::EventKind;
use pinfold_protocol::shim::{Start, Tag};
use serde::Serialize;
use serde_json::json;
use tokio::sync::mpsc::UnboundedSender;

use crate::cell::News;
use crate::store::{Event, Store, Subject};

/// Distinct denials in a report. The rest are counted, under one entry a rule.
const MOST_DENIALS: usize = 50;
/// Programs and requests recorded for a run, or in a minute for what finished runs left behind.
const MOST_EVENTS: usize = 10_000;
const LONGEST_TARGET: usize = 1024;

pub struct Ledger {
    pub store: Arc<Store>,
    pub subject: Subject,
    books: Mutex<Books>,
}

struct Books {
    open: HashMap<Tag, OpenRun>,
    /// For processes whose run has finished.
    late: Book,
    late_since: Instant,
    /// Knows the secrets of every run so far, as one run's process can outlive it.
    redactor: Arc<Redactor>,
}

struct OpenRun {
    book: Book,
    start: Arc<Start>,
    news: UnboundedSender<News>,
}

#[derive(Default)]
pub struct Book {
    pub denials: Vec<Denial>,
    recorded: usize,
    /// Events that were counted and not recorded.
    folded: u64,
}

impl Book {
    /// Whether the denial is news, and not a repeat or one too many.
    fn add(&mut self, mut denial: Denial) -> bool {
        let same = |other: &Denial, denial: &Denial| {
            (other.rule, &other.operation, &other.target)
                == (denial.rule, &denial.operation, &denial.target)
        };
        let is_over = self.denials.len() >= MOST_DENIALS
            && !self.denials.iter().any(|other| same(other, &denial));
        if is_over {
            self.folded += 1;
            (denial.operation, denial.target) =
                ("various".into(), "(more targets than are listed)".into());
        }
        match self.denials.iter_mut().find(|other| same(other, &denial)) {
            Some(first) => {
                first.count += 1;
                false
            }
            None => {
                self.denials.push(denial);
                true
            }
        }
    }
}

impl Ledger {
    pub fn new(store: Arc<Store>, subject: Subject) -> Self {
        let books = Books {
            open: HashMap::new(),
            late: Book::default(),
            late_since: Instant::now(),
            redactor: Arc::default(),
        };
        Self {
            store,
            subject,
            books: Mutex::new(books),
        }
    }

    /// The cell's redactor, once it has learnt these variables.
    pub fn learn<'a>(&self, env: impl Iterator<Item = (&'a str, &'a str)>) -> Arc<Redactor> {
        let redactor = &mut self.books.lock().redactor;
        let learner = Arc::make_mut(redactor);
        env.for_each(|(name, value)| learner.learn(name, value));
        redactor.clone()
    }

    pub fn redactor(&self) -> Arc<Redactor> {
        self.books.lock().redactor.clone()
    }

    pub fn open(&self, start: Arc<Start>, news: UnboundedSender<News>) {
        self.books.lock().open.insert(
            start.tag,
            OpenRun {
                book: Book::default(),
                start,
                news,
            },
        );
    }

    pub fn close(&self, tag: Tag) -> Book {
        let book = self
            .books
            .lock()
            .open
            .remove(&tag)
            .map(|run| run.book)
            .unwrap_or_default();
        self.note_folded(Some(tag), book.folded);
        book
    }

    pub fn start_of(&self, tag: Tag) -> Option<Arc<Start>> {
        Some(self.books.lock().open.get(&tag)?.start.clone())
    }

    pub fn tell(&self, tag: Tag, news: News) {
        if let Some(run) = self.books.lock().open.get(&tag) {
            _ = run.news.send(news);
        }
    }

    pub fn tell_all(&self, news: impl Fn() -> News) {
        self.books
            .lock()
            .open
            .values()
            .for_each(|run| _ = run.news.send(news()));
    }

    fn note_folded(&self, tag: Option<Tag>, events: u64) {
        if events > 0 {
            self.queue(
                tag,
                None,
                EventKind::Folded,
                &json!({ "events": events, "why": "more than are recorded one by one" }),
            );
        }
    }

    /// Says what was folded for background processes, and lets them be recorded afresh.
    pub fn turn_page(&self, after: Duration) {
        let mut books = self.books.lock();
        if books.late_since.elapsed() >= after {
            books.late_since = Instant::now();
            let late = std::mem::take(&mut books.late);
            self.note_folded(
                None,
                late.folded
                    .max(late.denials.iter().map(|denial| denial.count - 1).sum()),
            );
        }
    }

    fn queue(
        &self,
        tag: Option<Tag>,
        rule: Option<Rule>,
        kind: EventKind,
        detail: &impl Serialize,
    ) {
        self.store.queue(
            Event::new(kind, &self.subject, detail)
                .of_run(tag.map(|tag| tag as i64))
                .under(rule),
        );
    }

    /// What cannot be traced to a run goes to the newest one in progress.
    fn with_book<T>(
        &self,
        tag: Option<Tag>,
        work: impl FnOnce(&mut Book) -> T,
    ) -> (Option<Tag>, T) {
        let books = &mut *self.books.lock();
        let tag = tag.or_else(|| books.open.keys().max().copied());
        (
            tag,
            work(
                tag.and_then(|tag| books.open.get_mut(&tag))
                    .map_or(&mut books.late, |run| &mut run.book),
            ),
        )
    }

    pub fn deny(&self, tag: Option<Tag>, mut denial: Denial) {
        let redactor = self.redactor();
        (denial.target, denial.hint) = (redactor.text(&denial.target), redactor.text(&denial.hint));
        denial
            .target
            .truncate(denial.target.floor_char_boundary(LONGEST_TARGET));
        let (tag, is_news) = self.with_book(tag, |book| book.add(denial.clone()));
        if is_news {
            let Denial {
                rule,
                operation,
                target,
                hint,
                ..
            } = denial;
            self.queue(
                tag,
                Some(rule),
                EventKind::Denial,
                &json!({ "operation": operation, "target": target, "hint": hint }),
            );
        }
    }

    /// Records an event that is no denial, unless there have been too many.
    pub fn note<D: Serialize>(
        &self,
        tag: Option<Tag>,
        rule: Option<Rule>,
        kind: EventKind,
        detail: impl FnOnce(&Redactor) -> D,
    ) {
        let (tag, fits) = self.with_book(tag, |book| {
            // What belongs to a class, such as a push, cannot be crowded out by reads.
            let fits = book.recorded
                < if rule.is_some() {
                    2 * MOST_EVENTS
                } else {
                    MOST_EVENTS
                };
            if fits {
                book.recorded += 1
            } else {
                book.folded += 1
            }
            fits
        });
        if fits {
            self.queue(tag, rule, kind, &detail(&self.redactor()));
        }
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.turn_page(Duration::ZERO);
    }
}
