//! The tables' path patterns.
//!
//! Segments are separated by `/`, and a segment's alternatives by `|`. An alternative may hold one
//! `*` for any text, or be `#` for text that starts with a digit. `**` stands for any number of
//! segments, and only at either end, which keeps matching linear.

use super::path::Segments;

pub(super) struct Pattern {
    open_start: bool,
    open_end: bool,
    segments: Vec<Vec<Glob>>,
}

enum Glob {
    Exact(&'static str),
    Around(&'static str, &'static str),
    Number,
}

impl Glob {
    fn new(text: &'static str) -> Self {
        debug_assert!(
            text.matches('*').count() < 2 && text == text.to_lowercase(),
            "{text}"
        );
        match text.split_once('*') {
            Some((prefix, suffix)) => Self::Around(prefix, suffix),
            None if text == "#" => Self::Number,
            None => Self::Exact(text),
        }
    }

    fn matches(&self, segment: &str) -> bool {
        match *self {
            Self::Exact(text) => segment == text,
            Self::Around(prefix, suffix) => {
                segment.len() >= prefix.len() + suffix.len()
                    && prefix.bytes().zip(segment.bytes()).all(|(a, b)| a == b)
                    && suffix
                        .bytes()
                        .rev()
                        .zip(segment.bytes().rev())
                        .all(|(a, b)| a == b)
            }
            Self::Number => segment.starts_with(|it: char| it.is_ascii_digit()),
        }
    }
}

impl Pattern {
    pub fn new(text: &'static str) -> Self {
        let (start, end) = (text.strip_prefix("**/"), text.ends_with("/**"));
        let inner = start.unwrap_or(text).trim_end_matches("/**");
        let segments = inner
            .split_terminator('/')
            .map(|it| it.split('|').map(Glob::new).collect());
        Self {
            open_start: start.is_some(),
            open_end: end,
            segments: segments.collect(),
        }
    }

    pub fn matches(&self, path: &Segments) -> bool {
        let Some(spare) = path.len().checked_sub(self.segments.len()) else {
            return false;
        };
        match (self.open_start, self.open_end) {
            (false, false) => spare == 0 && self.starts(path),
            (false, true) => self.starts(path),
            (true, false) => self.starts(&path[spare..]),
            (true, true) => self.tails(path).next().is_some(),
        }
    }

    /// What follows each place where the pattern occurs.
    pub fn tails<'p, 's>(&self, path: &'p Segments<'s>) -> impl Iterator<Item = &'p Segments<'s>> {
        let length = self.segments.len();
        (length..=path.len())
            .filter(move |end| self.starts(&path[end - length..]))
            .map(|end| &path[end..])
    }

    fn starts(&self, path: &Segments) -> bool {
        let mut pairs = self.segments.iter().zip(path);
        pairs.all(|(globs, segment)| globs.iter().any(|glob| glob.matches(segment)))
    }
}
