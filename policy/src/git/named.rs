//! The files and folders that a repository's config has git read or run.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::config::{Config, Setting};
use crate::OsText;
use crate::host::{Entry, Files, LONGEST_READ, resolve};

/// Config files that one repository may have, with those that they include.
pub const MOST_CONFIGS: usize = 256;

/// Keys whose value is a command that git runs from the top of the worktree, in everyday work.
#[rustfmt::skip]
const COMMANDS: &[(&str, &[&str])] = &[
    ("core", &["fsmonitor", "editor", "pager", "sshcommand", "askpass"]),
    ("hook", &["command"]),
    ("filter", &["clean", "smudge", "process"]),
    ("diff", &["external", "command", "textconv"]),
    ("merge", &["driver"]),
    ("credential", &["helper"]),
    ("gpg", &["program"]),
    ("sequence", &["editor"]),
    ("interactive", &["difffilter"]),
];

fn is_command(setting: &Setting) -> bool {
    COMMANDS
        .iter()
        .any(|(section, keys)| *section == setting.section && keys.contains(&&*setting.key))
}

/// Whether other files are protected because of what this config says.
pub fn names_files(config: &[u8]) -> bool {
    Config::parse(config)
        .settings
        .iter()
        .any(|it| is_command(it) || it.is("core", "hookspath") || is_include(it))
}

fn is_include(setting: &Setting) -> bool {
    setting.is("include", "path") || setting.is("includeif", "path")
}

/// Where a user's own settings for git lie.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct UserConfig {
    pub home: OsText,
    pub files: Vec<OsText>,
}

/// All of a repository's settings, whichever file has them.
#[derive(Default)]
pub struct Settings {
    pub all: Vec<Setting>,
    pub included: Vec<PathBuf>,
}

impl UserConfig {
    fn path(&self, base: &Path, path: &Path) -> PathBuf {
        path.strip_prefix("~")
            .map_or_else(|_| base.join(path), |rest| self.home.join(rest))
    }

    /// An error is the file that takes them past the limits, or one of the repository's that cannot be read.
    pub fn settings(&self, files: &dyn Files, git_dirs: &[&Path]) -> Result<Settings, PathBuf> {
        let own = git_dirs
            .iter()
            .flat_map(|folder| ["config", "config.worktree"].map(|name| folder.join(name)));
        let mut queue: VecDeque<PathBuf> = self
            .files
            .iter()
            .map(|file| file.to_path_buf())
            .chain(own)
            .collect();
        let (mut found, mut seen) = (Settings::default(), BTreeSet::new());
        while let Some(file) = queue.pop_front() {
            let real = resolve(files, &file).path;
            if !seen.insert(real.clone()) {
                continue;
            }
            let text = match files.read(&real) {
                None if matches!(files.entry(&real), Entry::File | Entry::Denied)
                    && git_dirs.iter().any(|folder| file.starts_with(folder)) =>
                {
                    return Err(file);
                }
                text => text.unwrap_or_default(),
            };
            if seen.len() > MOST_CONFIGS || text.len() >= LONGEST_READ {
                return Err(file);
            }
            for setting in Config::parse(&text).settings {
                if is_include(&setting) {
                    let included = self.path(file.parent().unwrap_or(&file), &setting.path());
                    found.included.push(included.clone());
                    queue.push_back(included);
                }
                found.all.push(setting);
            }
        }
        Ok(found)
    }

    /// The folders of hooks that `core.hooksPath` names.
    pub fn hook_folders(&self, settings: &Settings, checkout: &Path) -> Vec<PathBuf> {
        let named = settings
            .all
            .iter()
            .filter(|it| it.is("core", "hookspath") && !it.bytes().is_empty());
        let with_scripts = |hooks: PathBuf| {
            // Husky's hooks, in `_`, only run their namesakes in the folder above.
            let scripts = hooks
                .parent()
                .filter(|_| hooks.ends_with("_"))
                .map(Path::to_path_buf);
            scripts.into_iter().chain([hooks])
        };
        named
            .map(|setting| self.path(checkout, &setting.path()))
            .flat_map(with_scripts)
            .collect()
    }

    /// Each word of a command as a path, and whether it is a program's.
    pub fn command_words(&self, settings: &Settings, checkout: &Path) -> Vec<(PathBuf, bool)> {
        const MOST_WORDS: usize = 32;
        let mut paths = Vec::new();
        for command in settings.all.iter().filter(|it| is_command(it)) {
            let text = String::from_utf8_lossy(command.bytes());
            let words = shlex::Shlex::new(text.trim_start_matches('!')).take(MOST_WORDS);
            // Some keys hold one path, spaces and all.
            let whole = Path::new(OsStr::from_bytes(command.bytes())).to_path_buf();
            let words = words
                .map(|word| PathBuf::from(word.trim_end_matches(';')))
                .chain([whole]);
            paths.extend(words.enumerate().map(|(index, word)| {
                (
                    self.path(checkout, &word),
                    index == 0 && word.components().count() > 1,
                )
            }));
        }
        paths
    }

    /// The scripts that commands name: each word that is a file, and a program's path even if it is none yet.
    pub fn scripts(&self, files: &dyn Files, settings: &Settings, checkout: &Path) -> Vec<PathBuf> {
        let is_script = |(path, is_program): &(PathBuf, bool)| match resolve(files, path).entry {
            Entry::File => true,
            Entry::Absent | Entry::Denied => *is_program,
            _ => false,
        };
        let words = self.command_words(settings, checkout).into_iter();
        words.filter(is_script).map(|(path, _)| path).collect()
    }

    /// Where the remotes would lie, if their URLs are paths.
    pub fn remotes_on_disk(&self, settings: &Settings, checkout: &Path) -> Vec<PathBuf> {
        let urls = settings
            .all
            .iter()
            .filter(|it| it.is("remote", "url") || it.is("remote", "pushurl"));
        let on_disk = |url: PathBuf| match url.strip_prefix("file:") {
            Ok(path) => Path::new("/").join(path),
            Err(_) => self.path(checkout, &url),
        };
        urls.map(Setting::path).map(on_disk).collect()
    }
}
