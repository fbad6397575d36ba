//! What Pinfold knows of git's files. All that is read here was open to a tool, so is not trusted.

pub mod config;
pub mod harmless;
pub mod named;
pub(crate) mod repository;

/// The hooks of githooks(5).
#[rustfmt::skip]
pub(crate) const HOOKS: &[&str] = &[
    "applypatch-msg", "pre-applypatch", "post-applypatch", "pre-commit", "pre-merge-commit", "prepare-commit-msg",
    "commit-msg", "post-commit", "pre-rebase", "post-checkout", "post-merge", "pre-push", "pre-receive", "update",
    "proc-receive", "post-receive", "post-update", "reference-transaction", "push-to-checkout", "pre-auto-gc",
    "post-rewrite", "sendemail-validate", "fsmonitor-watchman", "post-index-change", "p4-changelist",
    "p4-prepare-changelist", "p4-post-changelist", "p4-pre-submit",
];

/// The command that a `git` process runs, from its arguments.
pub fn subcommand<'a>(arguments: impl IntoIterator<Item = &'a [u8]>) -> Option<&'a [u8]> {
    let mut words = arguments.into_iter().skip(1);
    loop {
        match words.next()? {
            b"-C" | b"-c" | b"--git-dir" | b"--work-tree" | b"--namespace" => _ = words.next(),
            [b'-', ..] => {}
            command => return Some(command),
        }
    }
}
