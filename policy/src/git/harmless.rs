//! Tells from their content which changes to git's own files run nothing and redirect nothing.

use std::collections::{BTreeSet, HashSet};

use serde::{Deserialize, Serialize};

use super::config::{Config, Setting};

/// Keys of git-config(1) whose values are neither a command, a path nor an address.
#[rustfmt::skip]
const HARMLESS: &[(&str, &[&str])] = &[
    // Identity.
    ("user", &["name", "email", "useconfigonly"]),
    ("author", &["name", "email"]),
    ("committer", &["name", "email"]),
    // Habits.
    ("pull", &["ff", "rebase"]),
    ("push", &["default", "autosetupremote", "followtags", "useforceifincludes", "negotiate"]),
    ("fetch", &["prune", "parallel", "output", "showforcedupdates", "writecommitgraph", "unpacklimit"]),
    ("branch", &["autosetupmerge", "autosetuprebase", "sort"]),
    ("checkout", &["guess", "workers", "thresholdforparallelism"]),
    ("merge", &["ff", "conflictstyle", "autostash", "log", "stat", "renames", "renamelimit", "verbosity"]),
    ("rebase", &["autosquash", "autostash", "updaterefs", "stat", "abbreviatecommands", "forkpoint", "rebasemerges", "missingcommitscheck"]),
    ("rerere", &["enabled", "autoupdate"]),
    ("commit", &["gpgsign", "verbose", "cleanup", "status"]),
    ("tag", &["gpgsign", "sort"]),
    ("init", &["defaultbranch"]),
    ("apply", &["whitespace", "ignorewhitespace"]),
    ("worktree", &["guessremote"]),
    ("submodule", &["active", "fetchjobs"]),
    // How things are shown.
    ("diff", &["algorithm", "renames", "renamelimit", "context", "colormoved", "mnemonicprefix", "noprefix", "indentheuristic"]),
    ("log", &["date", "decorate", "abbrevcommit", "follow"]),
    ("status", &["short", "branch", "showstash", "relativepaths", "aheadbehind"]),
    ("grep", &["linenumber", "patterntype"]),
    ("column", &["ui"]),
    ("i18n", &["commitencoding", "logoutputencoding"]),
    // Storage and sparse checkouts.
    ("core", &[
        "repositoryformatversion", "filemode", "logallrefupdates", "autocrlf", "eol", "safecrlf", "whitespace", "quotepath",
        "abbrev", "compression", "precomposeunicode", "preloadindex", "untrackedcache", "commitgraph", "longpaths",
        "sparsecheckout", "sparsecheckoutcone",
    ]),
    ("index", &["sparse", "version", "threads"]),
    ("extensions", &["worktreeconfig"]),
    ("feature", &["manyfiles"]),
    ("gc", &["auto", "autodetach", "autopacklimit", "writecommitgraph"]),
    ("maintenance", &["auto", "autodetach"]),
    ("pack", &["threads", "window", "depth", "compression"]),
    // Git LFS sets this by itself.
    ("lfs", &["repositoryformatversion"]),
];

/// These say what a repository is, so only a tool's own may have them changed.
const FORMAT: &[(&str, &[&str])] = &[
    ("core", &["bare", "ignorecase", "symlinks"]),
    (
        "extensions",
        &[
            "objectformat",
            "refstorage",
            "relativeworktrees",
            "partialclone",
        ],
    ),
    ("receive", &["denycurrentbranch"]),
];

/// What tools have done to one repository's config so far.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// A tool made the repository.
    pub is_tools: bool,
    /// The remotes that tools added.
    pub added: BTreeSet<String>,
    /// The one that a tool's own repository began with, as a clone does. It counts as the user's.
    pub first: Option<String>,
}

/// What a change to a config is judged against.
pub struct Setup<'a> {
    pub history: &'a History,
    /// The remotes that any of the repository's config files name now.
    pub remotes: &'a BTreeSet<Vec<u8>>,
    /// It is the repository's main config, and not one worktree's.
    pub is_shared: bool,
    /// Whether `core.worktree` may have this value.
    pub is_checkout: &'a dyn Fn(&Setting) -> bool,
}

fn is_listed(table: &[(&str, &[&str])], setting: &Setting) -> bool {
    let has = |(section, keys): &(&str, &[&str])| {
        *section == setting.section && keys.contains(&&*setting.key)
    };
    setting.subsection.is_none() && table.iter().any(has)
}

/// A name that git cannot take for a URL, a path or an option.
fn plain_name(name: &[u8]) -> Option<&str> {
    let is_plain = name.first().is_some_and(u8::is_ascii_alphanumeric)
        && name
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte));
    str::from_utf8(name).ok().filter(|_| is_plain)
}

/// Any other scheme, and `name::`, has git run a program of that name.
fn is_ordinary_url(url: &[u8]) -> bool {
    let url = String::from_utf8_lossy(url);
    let (scheme, rest) = url.split_once("://").unwrap_or(("file", &url));
    let before_address = url.split(['[', '/']).next().unwrap_or_default();
    ["https", "http", "ssh", "git", "file"].contains(&scheme)
        && !rest.is_empty()
        && !rest.starts_with('-')
        && !before_address.contains("::")
        && !url.contains(char::is_control)
}

struct Judge<'a> {
    setup: &'a Setup<'a>,
    /// With the remotes that this change adds.
    history: History,
    old: HashSet<&'a Setting>,
    submodules: HashSet<&'a [u8]>,
    tracked: HashSet<&'a [u8]>,
    is_bare: bool,
}

impl Judge<'_> {
    fn is_users(&self, remote: &[u8]) -> bool {
        let is_added = plain_name(remote).is_some_and(|name| self.history.added.contains(name));
        let is_first = self
            .history
            .first
            .as_ref()
            .is_some_and(|first| first.as_bytes() == remote);
        // The owner has made it theirs, by tracking it or by accepting that.
        let is_tracked = || self.tracked.contains(remote) && self.setup.remotes.contains(remote);
        remote == b"."
            || is_first
            || self.setup.remotes.contains(remote) && !is_added
            || is_tracked()
    }

    fn is_harmless_in_remote(&self, name: &[u8], setting: &Setting) -> bool {
        let Some(name) = plain_name(name) else {
            return false;
        };
        let is_first = self.history.first.as_deref() == Some(name);
        let stays_apart = || {
            let refspec = String::from_utf8_lossy(setting.bytes());
            let into = refspec.rsplit_once(':').map_or("", |(_, into)| into);
            into.starts_with(&format!("refs/remotes/{name}/"))
                || is_first && into.starts_with("refs/tags/")
        };
        match &*setting.key {
            "url" => {
                !self.setup.remotes.contains(name.as_bytes()) && is_ordinary_url(setting.bytes())
            }
            "fetch" | "mirror" if is_first && self.is_bare => true,
            "promisor" | "partialclonefilter" => is_first,
            "fetch" => (is_first || self.history.added.contains(name)) && stays_apart(),
            "tagopt" | "prune" => is_first || self.history.added.contains(name),
            _ => false,
        }
    }

    /// Whether adding this setting, or taking it away, is harmless.
    fn is_harmless(&self, setting: &Setting) -> bool {
        let is_old = self.old.contains(setting);
        match (
            &*setting.section,
            setting.subsection.as_deref(),
            &*setting.key,
        ) {
            ("advice" | "color", ..) => true,
            ("core", None, "worktree") => (self.setup.is_checkout)(setting),
            ("lfs", Some(_), "access" | "locksverify") => true,
            _ if is_listed(HARMLESS, setting) => true,
            _ if !self.setup.is_shared => false,
            ("remote", Some(name), _) => self.is_harmless_in_remote(name, setting),
            ("branch", Some(_), "remote" | "pushremote") | ("remote", None, "pushdefault") => {
                is_old || self.is_users(setting.bytes())
            }
            ("branch", Some(_), key) => [
                "merge",
                "rebase",
                "description",
                "gh-merge-base",
                "vscode-merge-base",
            ]
            .contains(&key),
            ("submodule", Some(name), "url") => {
                is_old || !self.submodules.contains(name) && is_ordinary_url(setting.bytes())
            }
            ("submodule", Some(_), "update") => !setting.bytes().starts_with(b"!"),
            ("submodule", Some(_), "active" | "branch") => true,
            _ => self.history.is_tools && is_listed(FORMAT, setting),
        }
    }
}

/// If `new` differs from `old` in harmless settings alone, the history after that change.
pub fn config(old: &[u8], new: &[u8], setup: &Setup) -> Option<History> {
    let (old, new) = (Config::parse(old), Config::parse(new));
    let mut history = setup.history.clone();
    for name in remotes(&new.settings).difference(setup.remotes) {
        let name = plain_name(name)?.to_owned();
        if history.is_tools && history.first.is_none() && setup.remotes.is_empty() {
            history.first = Some(name);
        } else {
            history.added.insert(name);
        }
    }
    let urls = old
        .settings
        .iter()
        .filter(|setting| setting.is("submodule", "url"));
    let judge = Judge {
        setup,
        history,
        old: old.settings.iter().collect(),
        submodules: urls
            .filter_map(|setting| setting.subsection.as_deref())
            .collect(),
        tracked: old
            .settings
            .iter()
            .filter(|it| it.is("branch", "remote"))
            .map(Setting::bytes)
            .collect(),
        is_bare: new
            .settings
            .iter()
            .any(|it| it.is("core", "bare") && it.bytes() == b"true"),
    };
    // In order, since the last value of a key wins.
    let matters = |setting: &&Setting| !judge.is_harmless(setting);
    let is_same = old
        .settings
        .iter()
        .filter(matters)
        .eq(new.settings.iter().filter(matters));
    (is_same && old.is_valid && new.is_valid).then_some(judge.history)
}

pub fn remotes(settings: &[Setting]) -> BTreeSet<Vec<u8>> {
    let named = settings
        .iter()
        .filter(|setting| setting.section == "remote");
    named
        .filter_map(|setting| setting.subsection.clone())
        .collect()
}

/// Whether two configs name the same remotes and submodules.
pub fn has_same_workspace(old: &[u8], new: &[u8]) -> bool {
    let workspace = |text| {
        let mut settings = Config::parse(text).settings;
        settings.retain(|it| {
            it.subsection.is_some() && ["remote", "submodule", "url"].contains(&&*it.section)
        });
        settings
    };
    workspace(old) == workspace(new)
}

/// Whether a rebase's list of steps has no `exec`, or `x` for short.
pub fn steps(list: &[u8]) -> bool {
    let mut lines = list
        .split(|byte| b"\n\r\0".contains(byte))
        .map(<[u8]>::trim_ascii_start);
    !lines.any(|line| line.starts_with(b"x") || line.starts_with(b"exec"))
}

/// Whether git has this merge strategy built in. For any other it runs a program of that name.
pub fn strategy(name: &[u8]) -> bool {
    [
        &b""[..],
        b"ort",
        b"recursive",
        b"resolve",
        b"octopus",
        b"ours",
        b"subtree",
    ]
    .contains(&name.trim_ascii_end())
}

/// Whether the options of a cherry-pick in progress name only a built-in strategy.
pub fn options(text: &[u8]) -> bool {
    let Config { settings, is_valid } = Config::parse(text);
    is_valid
        && settings
            .iter()
            .all(|setting| setting.key != "strategy" || strategy(setting.bytes()))
}
