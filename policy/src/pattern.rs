//! Patterns for files, as `.gitignore` has them.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::serde_as_text;

const LONGEST: usize = 1024;
/// In one list.
pub const MOST_PATTERNS: usize = 1024;

/// One line of a `.gitignore` at the top of the worktree.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Pattern(String);

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > LONGEST {
            return Err(format!("a pattern is at most {LONGEST} bytes long"));
        }
        crate::file::reject_expansions(text)?;
        let (negation, rest) = text
            .strip_prefix('!')
            .map_or(("", text), |rest| ("!", rest));
        let parts: Vec<&str> = rest
            .split('/')
            .filter(|part| !["", "."].contains(part))
            .collect();
        let problem = if text.contains(['\0', '\n']) || text.trim() != text {
            Some("holds a line break, a NUL byte or outer spaces")
        } else if parts.contains(&"..") {
            Some("holds \"..\"; write the path out")
        } else if parts.first().is_none_or(|first| *first == "~") {
            Some("must name something in the worktree, relative to it")
        } else if text
            .split('\\')
            .skip(1)
            .any(|rest| rest.starts_with(char::is_alphanumeric))
        {
            Some("holds a backslash; separate folders with /")
        } else {
            None
        };
        if let Some(problem) = problem {
            return Err(format!("{text:?} {problem}"));
        }
        let start = if rest.starts_with('/') || rest.starts_with("./") {
            "/"
        } else {
            ""
        };
        let end = if rest.ends_with('/') { "/" } else { "" };
        let pattern = Self(format!("{negation}{start}{}{end}", parts.join("/")));
        compile(pattern.lines()).map_err(|error| format!("{text:?} is not a pattern: {error}"))?;
        Ok(pattern)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(Pattern);

impl Pattern {
    /// The path that the pattern names at the top of the worktree, if it has no wildcard.
    pub fn literal(&self) -> Option<&Path> {
        let is_plain = !self.0.contains(['*', '?', '\\']) && !self.0.starts_with('!');
        is_plain.then(|| Path::new(self.0.trim_matches('/')))
    }

    /// Brackets and braces also stand for themselves, as frameworks name folders `[id]`.
    fn lines(&self) -> Vec<String> {
        let line = if self.0.starts_with('#') {
            format!("\\{}", self.0)
        } else {
            self.0.clone()
        };
        let braces = line.replace('{', "\\{").replace('}', "\\}");
        let mut lines = vec![braces.replace('[', "\\[").replace(']', "\\]"), braces];
        lines.dedup();
        lines
    }
}

fn compile(lines: impl IntoIterator<Item = String>) -> Result<Gitignore, ignore::Error> {
    let mut builder = GitignoreBuilder::new(".");
    for line in lines {
        builder.add_line(None, &line)?;
    }
    builder.build()
}

/// A list of patterns, ready to match paths that are relative to the worktree.
#[derive(Debug)]
pub struct Matcher {
    whole: Gitignore,
    /// The folders that a pattern leads through: `a` and `a/b` for `a/b/*.pem`.
    prefixes: Gitignore,
}

impl Matcher {
    pub fn new(patterns: &[Pattern]) -> Result<Self, String> {
        let lines = || patterns.iter().flat_map(Pattern::lines);
        let prefixes = lines()
            .filter(|line| !line.starts_with('!'))
            .flat_map(|line| {
                let line = line.trim_matches('/');
                let cuts = line.match_indices('/').map(|(at, _)| &line[..at]);
                let named = cuts.filter(|prefix| !prefix.ends_with("**"));
                named.map(|prefix| format!("/{prefix}")).collect::<Vec<_>>()
            });
        let compiled = compile(lines()).and_then(|whole| {
            Ok(Self {
                whole,
                prefixes: compile(prefixes)?,
            })
        });
        compiled.map_err(|error| error.to_string())
    }

    /// As in git, nothing beneath a folder that matches can be taken out again by `!`.
    pub fn matches(&self, path: &Path, is_folder: bool) -> bool {
        let mut steps = path.ancestors().filter(|step| !step.as_os_str().is_empty());
        steps.any(|step| {
            self.whole
                .matched(step, is_folder || step != path)
                .is_ignore()
        })
    }

    /// Whether a link at `path` would decide where a pattern leads.
    pub fn leads_through(&self, path: &Path) -> bool {
        self.prefixes.matched(path, true).is_ignore()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matcher(patterns: &[&str]) -> Matcher {
        Matcher::new(
            &patterns
                .iter()
                .map(|it| it.parse().unwrap())
                .collect::<Vec<_>>(),
        )
        .unwrap()
    }

    #[test]
    fn patterns_mean_what_they_do_to_git() {
        for (patterns, path, expected) in [
            (&["*.pem"][..], "a/b/key.pem", true),
            (&["**/*.pem"], "key.pem", true),
            (&["*.pem"], "key.pem.txt", false),
            (&["deploy/"], "a/deploy/run", true),
            (&["deploy/"], "deploy", false),
            (&["/deploy"], "a/deploy", false),
            (&["./deploy"], "deploy/run", true),
            (&["./deploy"], "a/deploy/run", false),
            (&["a/*.sh"], "a/b/x.sh", false),
            (&["*.pem", "!test.pem"], "a/test.pem", false),
            (&["keys/", "!keys/public"], "keys/public", true),
            (&["app/[id]/page"], "app/[id]/page", true),
            (&["[ab].txt"], "a.txt", true),
            (&["#notes"], "#notes", true),
            (&["{name}"], "{name}", true),
        ] {
            assert_eq!(
                matcher(patterns).matches(path.as_ref(), false),
                expected,
                "{patterns:?} {path}"
            );
        }
    }

    #[test]
    fn the_folders_on_the_way_are_known() {
        let matcher = matcher(&["a/b/*.pem", "**/conf/key", "*.sh"]);
        for (path, expected) in [
            ("a", true),
            ("a/b", true),
            ("x/a", false),
            ("x/conf", true),
            ("x", false),
        ] {
            assert_eq!(matcher.leads_through(path.as_ref()), expected, "{path}");
        }
    }

    #[test]
    fn what_would_match_nothing_is_refused() {
        for text in [
            "", ".", "/", "../x", "~/x", "$HOME/x", "{a,b}", "a\\b", " a", "[z-a]",
        ] {
            assert!(text.parse::<Pattern>().is_err(), "{text}");
        }
    }
}
