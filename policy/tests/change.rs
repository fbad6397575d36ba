//! Tables of what paths are, which moves are plain, and which of git's files are harmless.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinfold_policy::EffectClass::{self, *};
use pinfold_policy::change::Node::{File, Folder, Link};
use pinfold_policy::change::Status::{Denied, Held, Ordinary, Protected};
use pinfold_policy::change::{Draft, Kind, Node, Rules, Status};
use pinfold_policy::git::harmless::History;
use pinfold_policy::host::{Entry, Files, Host, Identity, Platform};
use pinfold_policy::{ClassSet, Policy, Request, Rule, Terms, project};

const TOP: &str = "/home/u/work";
const ORIGIN: &str = "[core]\nbare = false\n[remote \"origin\"]\nurl = https://forge.test/r\n";
const FILES: &[(&str, &str)] = &[
    (".git/HEAD", ""),
    (
        ".git/config",
        "[core]\nhooksPath = own-hooks\n[hook \"lint\"]\ncommand = sh scripts/lint --fix\n[include]\npath = ../shared",
    ),
    (".git/modules/sub/HEAD", ""),
    (".git/modules/sub/objects/x", ""),
    (".git/refs/remotes/origin/HEAD", ""),
    (".venv/bin/python", ""),
    ("bare/HEAD", ""),
    ("bare/objects/x", ""),
    ("nested/.git/HEAD", ""),
    ("nested/.git/config", "[core]\nhooksPath = tools"),
    ("scripts/lint", ""),
    ("src/HEAD", ""),
    ("web/package.json", ""),
];

struct Model;

fn at(path: &str) -> PathBuf {
    Path::new(TOP).join(path)
}

impl Files for Model {
    fn entry(&self, path: &Path) -> Entry {
        match FILES
            .iter()
            .map(|(file, _)| at(file))
            .find(|file| file.starts_with(path))
        {
            Some(file) if file == path => Entry::File,
            None if path != "/tmp" => Entry::Absent,
            _ => Entry::Folder,
        }
    }

    fn list(&self, _: &Path, _: usize) -> Option<Vec<OsString>> {
        Some(Vec::new())
    }

    fn read(&self, path: &Path) -> Option<Vec<u8>> {
        FILES
            .iter()
            .find(|(file, _)| at(file) == path)
            .map(|(_, text)| text.as_bytes().into())
    }
}

fn rules(files: &str, deny: &[EffectClass]) -> Rules {
    let policy = Policy::parse(format!("version = 1\n[files]\n{files}").as_bytes()).unwrap();
    let request = Request {
        deny: ClassSet::of(deny),
        ..Request::default()
    };
    let host = Host {
        platform: Platform {
            kernel: "model".into(),
            landlock_abi: 2,
            pinfold: "0".into(),
        },
        user: Identity {
            uid: 1000,
            gid: 1000,
            groups: Vec::new(),
        },
        account_home: Some("/home/u".into()),
        places: BTreeMap::new(),
        own_paths: Vec::new(),
        policy_file: None,
    };
    let terms = Terms::settle(&policy, None, &request).unwrap();
    Rules::new(Arc::new(
        project(&policy, &terms, &host, TOP.as_ref(), &Model).unwrap(),
    ))
    .unwrap()
}

fn check(rules: &Rules, table: &[(&str, Node, Status)]) {
    for (path, node, expected) in table {
        assert_eq!(
            rules.status(&at(path), *node, &Model),
            *expected,
            "{path} {node:?}"
        );
    }
}

const SETTINGS: Status = Held(Kind::Settings);
const REFUSED: Status = Denied(Rule::ProtectedPath);

#[test]
fn built_in_names_count_at_any_depth_but_among_packages() {
    check(
        &rules("", &[]),
        &[
            ("src/main.rs", File, Ordinary),
            (".envrc", File, SETTINGS),
            ("a/b/c/.vscode/tasks.json", File, SETTINGS),
            (".VSCode/tasks.json", File, SETTINGS),
            (".vscode", Link, SETTINGS),
            ("team.code-workspace", File, SETTINGS),
            ("mise.local.toml", File, SETTINGS),
            ("lefthook.yml", File, SETTINGS),
            (".github/hooks/start.json", File, SETTINGS),
            (".github", Link, SETTINGS),
            (".github/workflows/ci.yml", File, Ordinary),
            (".husky/_/.gitignore", File, Ordinary),
            ("node_modules/package/.vscode/settings.json", File, Ordinary),
            (".opencode/node_modules/plugin/index.js", File, SETTINGS),
            (".claude/worktrees/topic/src/main.rs", File, Ordinary),
            (".claude/worktrees/topic/.envrc", File, SETTINGS),
            (".git/refs/heads/.envrc", File, Ordinary),
            (".7.pinfold-new", File, REFUSED),
        ],
    );
}

#[test]
fn gits_files_count_in_every_repository() {
    check(
        &rules("", &[]),
        &[
            (".git/config", File, Held(Kind::Config)),
            (".git/config.lock", File, Held(Kind::Lock)),
            (".git/hooks/pre-commit", File, SETTINGS),
            (".git/hooks/pre-commit.sample", File, Ordinary),
            (".git/hooks", Link, SETTINGS),
            (".git/COMMIT_EDITMSG", Link, SETTINGS),
            (".git/COMMIT_EDITMSG", File, Ordinary),
            (".git/commondir", File, REFUSED),
            (".git/remotes/origin", File, SETTINGS),
            (".git/refs/remotes/origin/config", File, Ordinary),
            (".git/rebase-merge/git-rebase-todo", File, Held(Kind::Steps)),
            (".git/rebase-merge/strategy", File, Held(Kind::Strategy)),
            (".git/sequencer/opts.lock", File, Held(Kind::Lock)),
            (".git/worktrees/w/commondir", File, Held(Kind::CommonDir)),
            (".git/worktrees/w/gitdir", File, Held(Kind::BackLink)),
            (".git/worktrees/w/config.worktree", File, Held(Kind::Config)),
            (".git/modules/sub/config", File, Held(Kind::Config)),
            (".git", File, REFUSED),
            ("HEAD", File, REFUSED),
            ("new/.git", File, Held(Kind::GitFile)),
            ("node_modules/x/.git/config", File, Held(Kind::Config)),
            ("bare/config", File, Held(Kind::Config)),
            ("bare/hooks/update", File, SETTINGS),
            ("src/config", File, Ordinary),
            ("src/hooks/update", File, Ordinary),
            ("src/commondir", File, SETTINGS),
        ],
    );
}

#[test]
fn what_a_config_names_counts_too() {
    check(
        &rules("", &[]),
        &[
            ("own-hooks/helper.sh", File, SETTINGS),
            ("scripts/lint", File, SETTINGS),
            ("scripts/other", File, Ordinary),
            ("scripts", Link, REFUSED),
            ("shared", File, SETTINGS),
            ("shared.lock", File, Held(Kind::Lock)),
            ("nested/tools/pre-push", File, SETTINGS),
            ("nested/other/pre-push", File, Ordinary),
        ],
    );
}

#[test]
fn patterns_protect_and_lift() {
    check(
        &rules(
            "protect = ['*.pem', 'conf/prod/', '.zed']\nunprotect = ['.vscode', '.zed', 'hooks', 'config']",
            &[],
        ),
        &[
            ("a/b/key.pem", File, Protected),
            ("conf/prod/db", File, Protected),
            ("conf", Link, Protected),
            ("conf/dev", File, Ordinary),
            ("a/.vscode/tasks.json", File, Ordinary),
            (".zed/tasks.json", File, Protected),
            (".git/hooks/pre-commit", File, SETTINGS),
            (".git/config", File, Held(Kind::Config)),
        ],
    );
}

#[test]
fn classes_are_decided_by_path() {
    let [commit, mutation, install] =
        [GitCommit, WorkspaceMutation, PackageInstall].map(|class| Denied(class.into()));
    check(
        &rules("", &[GitCommit, WorkspaceMutation, PackageInstall]),
        &[
            (".git/HEAD", File, commit),
            (".git/HEAD.lock", File, Held(Kind::Lock)),
            (".git/packed-refs.new", File, commit),
            (".git/refs/heads/new.lock", File, commit),
            (".git/refs/main", File, commit),
            (".git/refs/remotes/origin/main", File, Ordinary),
            (".git/index", File, Ordinary),
            ("nested/.git/refs/tags/v1", File, commit),
            ("nested/.git/HEAD", File, commit),
            ("new/.git/HEAD", File, Ordinary),
            ("src/refs/x", File, Ordinary),
            (".git/worktrees/new", Folder, mutation),
            ("nested/.gitmodules", File, mutation),
            ("a/node_modules/x", Folder, install),
            ("node_modules/.bin/x", Link, install),
            ("node_modules/.tmp/build", File, Ordinary),
            ("node_modules/.cache/node_modules/x", File, install),
            ("web/node_modules", Folder, Ordinary),
            ("web/node_modules", Link, install),
            ("src/node_modules", Folder, install),
            (".venv/bin/tool", File, install),
            (".venv/.lock", File, Ordinary),
            (".venv/.tmpAb12", File, Ordinary),
        ],
    );
}

#[test]
fn only_a_move_that_can_change_no_status_is_plain() {
    let plain = rules("", &[]);
    for (from, to, expected) in [
        ("a", "b/c", true),
        ("node_modules/a", "node_modules/.a-old", true),
        ("node_modules/a", "a", false),
        ("a", ".vscode", false),
        (".claude/a", "a", false),
        ("a", ".github", false),
        ("a", "b/.git", false),
        ("a", "bare/hooks", false),
        ("a", "bare/worktrees/w", false),
        ("a", "nested/tools", false),
    ] {
        assert_eq!(
            plain.is_plain_move(&at(from), &at(to), &Model),
            expected,
            "{from} {to}"
        );
    }
    assert!(!rules("protect = ['*.pem']", &[]).is_plain_move(&at("a"), &at("b"), &Model));
    assert_eq!(
        [".git", "scripts", "src"].map(|it| plain.pins(&at(it)).is_some()),
        [true, true, false]
    );
}

fn lands(path: &str, kind: Kind, earlier: Option<&str>, text: &str, history: &mut History) -> bool {
    let draft = Draft {
        path: &at(path),
        kind,
        bytes: text.as_bytes(),
        is_link: false,
        earlier: earlier.map(str::as_bytes),
    };
    rules("", &[]).may_land(&draft, history, &Model)
}

#[test]
fn a_config_lands_if_it_runs_and_redirects_nothing() {
    for (added, expected) in [
        ("[user]\nname = A\nemail = a@example.test", true),
        ("[PULL]\nRebase", true),
        (
            "[core]\nsparseCheckout = true\n[extensions]\nworktreeConfig = true",
            true,
        ),
        (
            "[branch \"b\"]\nremote = origin\nmerge = refs/heads/b",
            true,
        ),
        (
            "[remote \"fork\"]\nurl = git@forge.test:a/b\nfetch = +refs/heads/*:refs/remotes/fork/*",
            true,
        ),
        ("[remote \"fork\"]\nurl = ssh://[::1]/r", true),
        ("[submodule \"s\"]\nurl = ../s\nactive = true", true),
        ("[core]\nfsmonitor = x", false),
        ("[core]fsmonitor=x", false),
        ("[user]\nname = \"a\\\\\"\n[alias]\nst = !x", false),
        ("[unknown]\nkey = 1", false),
        ("[include]\npath = x", false),
        ("[core]\nbare = true", false),
        ("[core]\nworktree = /home/u", false),
        ("[remote \"origin\"]\nurl = https://other.test/r", false),
        ("[remote \"origin\"]\npushurl = https://other.test/r", false),
        (
            "[remote \"origin\"]\nfetch = +refs/*:refs/remotes/origin/*",
            false,
        ),
        ("[remote \"fork\"]\nurl = ext::sh", false),
        ("[remote \"fork\"]\nurl = helper://x", false),
        ("[remote \"fork\"]\nurl = ssh://-oProxyCommand=x", false),
        ("[remote \"fork\"]\nurl = /r\nuploadpack = x", false),
        (
            "[remote \"fork\"]\nurl = /r\nfetch = +refs/heads/*:refs/heads/*",
            false,
        ),
        ("[remote \"https://forge.test/r\"]\nurl = /r", false),
        (
            "[remote \"fork\"]\nurl = /r\n[branch \"b\"]\nremote = fork",
            false,
        ),
        ("[branch \"b\"]\nremote = https://other.test/r", false),
        ("[branch \"b\"]\nmergeOptions = -s x", false),
        ("[submodule \"s\"]\nupdate = !x", false),
        ("[user \"a\0\"]\nname = x", false),
        ("[user", false),
    ] {
        let new = format!("{ORIGIN}{added}\n");
        assert_eq!(
            lands(
                "bare/config",
                Kind::Config,
                Some(ORIGIN),
                &new,
                &mut History::default()
            ),
            expected,
            "{added}"
        );
    }
    assert!(!lands(
        "bare/config",
        Kind::Config,
        Some(ORIGIN),
        "[core]\nbare = false\n",
        &mut History::default()
    ));
    assert!(!lands(
        "bare/config.worktree",
        Kind::Config,
        None,
        "[remote \"origin\"]\nurl = /r\n",
        &mut History::default()
    ));
}

#[test]
fn a_remote_that_a_tool_added_is_remembered_unless_it_began_a_clone() {
    let (fork, track) = (
        "[remote \"fork\"]\nurl = /r\n",
        "[branch \"b\"]\nremote = fork\n",
    );
    for (start, expected) in [(Some(ORIGIN), false), (Some(""), false), (None, true)] {
        let (mut history, with_fork) = (
            History::default(),
            format!("{}{fork}", start.unwrap_or_default()),
        );
        assert!(lands(
            "bare/config",
            Kind::Config,
            start,
            &with_fork,
            &mut history
        ));
        assert_eq!(
            lands(
                "bare/config",
                Kind::Config,
                Some(&with_fork),
                &(with_fork.clone() + track),
                &mut history
            ),
            expected
        );
    }
}

#[test]
fn gits_other_files_land_by_their_content() {
    for (kind, text, expected) in [
        (Kind::GitFile, "gitdir: ../.git/modules/new\n", true),
        (Kind::GitFile, "gitdir: /home/u/work/bare\n", true),
        (Kind::GitFile, "gitdir: ../src\n", false),
        (Kind::GitFile, "gitdir: /tmp/x/.git\n", false),
        (Kind::GitFile, "gitdir: /home/u/other/.git\n", false),
        (Kind::GitFile, "", false),
        (Kind::CommonDir, "../..\n", true),
        (Kind::CommonDir, "../../../src\n", false),
        (Kind::BackLink, "/home/u/work/w/.git\n", true),
        (Kind::BackLink, "/home/u/.git\n", false),
        (Kind::Steps, "pick 1234 exec nothing\n# x\n", true),
        (Kind::Steps, "pick 1234 a\n\t x make\n", false),
        (Kind::Steps, "exec make", false),
        (Kind::Strategy, "ort\n", true),
        (Kind::Strategy, "x/../../program\n", false),
        (Kind::Options, "[options]\nstrategy = own\n", false),
        (Kind::Settings, "", false),
    ] {
        assert_eq!(
            lands("sub/file", kind, None, text, &mut History::default()),
            expected,
            "{kind:?} {text}"
        );
    }
}
