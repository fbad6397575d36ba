//! Tables of request shapes, and the search through them.

use super::body::Body;
use super::head::{Head, Methods};
use super::path::{Segments, readings};
use super::pattern::Pattern;
use super::verdict::{Effect, Verdict};

/// One family of shapes. Within a table the first matching rule wins; tables add up.
#[derive(Clone, Copy)]
pub(super) struct Table {
    /// The rules describe what follows one of these, under any prefix. With none, the whole path.
    pub roots: &'static [&'static str],
    pub rules: &'static [Rule],
}

pub(super) struct Rule {
    methods: Methods,
    path: &'static str,
    condition: fn(&Head, &Segments) -> bool,
    judge: Judge,
}

enum Judge {
    Fixed(Effect),
    ByBody(fn(&Head, Body) -> Verdict),
}

pub(super) const fn rule(methods: Methods, path: &'static str, effect: Effect) -> Rule {
    Rule {
        methods,
        path,
        condition: |_, _| true,
        judge: Judge::Fixed(effect),
    }
}

pub(super) const fn by_body(
    methods: Methods,
    path: &'static str,
    judge: fn(&Head, Body) -> Verdict,
) -> Rule {
    Rule {
        methods,
        path,
        condition: |_, _| true,
        judge: Judge::ByBody(judge),
    }
}

impl Rule {
    pub const fn when(self, condition: fn(&Head, &Segments) -> bool) -> Self {
        Self { condition, ..self }
    }

    pub fn needs_body(&self) -> bool {
        matches!(self.judge, Judge::ByBody(_))
    }

    pub fn is(&self, effect: Effect) -> bool {
        matches!(self.judge, Judge::Fixed(own) if own == effect)
    }

    pub fn judge(&self, head: &Head, body: Body) -> Verdict {
        match self.judge {
            Judge::Fixed(effect) => effect.into(),
            Judge::ByBody(judge) => judge(head, body),
        }
    }
}

pub(super) struct Hit {
    pub rule: &'static Rule,
    /// Whether it matched a reading of the path that every server shares.
    pub literal: bool,
}

/// The tables, with their patterns compiled.
pub(super) struct Index(Vec<Compiled>);

struct Compiled {
    roots: Vec<Pattern>,
    rules: Vec<(Pattern, &'static Rule)>,
}

impl Index {
    pub fn new(tables: &[Table]) -> Self {
        let compile = |table: &Table| Compiled {
            roots: table.roots.iter().copied().map(Pattern::new).collect(),
            rules: table
                .rules
                .iter()
                .map(|rule| (Pattern::new(rule.path), rule))
                .collect(),
        };
        Self(tables.iter().map(compile).collect())
    }

    /// The rules that match some reading of the request, each once.
    pub fn hits(&self, head: &Head) -> Vec<Hit> {
        let methods = head.possible_methods();
        let mut hits: Vec<Hit> = Vec::new();
        for reading in readings(head.path, methods.overlaps(Methods::UNSAFE)) {
            for table in &self.0 {
                let mut search = |path: &Segments| {
                    let found = table.rules.iter().find(|(pattern, rule)| {
                        rule.methods.overlaps(methods)
                            && pattern.matches(path)
                            && (rule.condition)(head, path)
                    });
                    if let Some(&(_, rule)) = found
                        && !hits.iter().any(|hit| std::ptr::eq(hit.rule, rule))
                    {
                        hits.push(Hit {
                            rule,
                            literal: reading.literal,
                        });
                    }
                };
                if table.roots.is_empty() {
                    search(&reading.segments);
                }
                table
                    .roots
                    .iter()
                    .flat_map(|root| root.tails(&reading.segments))
                    .for_each(search);
            }
        }
        hits
    }
}
