//! The REST APIs of GitHub, Gitea and GitLab.
//!
//! A rule covers every unsafe method unless the method changes the class: GitHub takes a POST for a
//! PATCH, and no real call is lost by it.

use super::head::Methods as M;
use super::quick_actions::{
    comment_on_commit, edit_merge_request, open_merge_request, write_issue,
};
use super::rule::{Table, by_body, rule};
use super::verdict::{
    CHANGE_REF, EDIT_PR, Effect, ISSUE_OR_PR, MERGE_PR, OPEN_PR, PUSH, RELEASE, UPDATE_PR_BRANCH,
    VENDOR, WRITE_CONTENTS, WRITE_ISSUE,
};

const SETTINGS: Effect = Effect::known(VENDOR, "change a repository's settings");
const WIKI: Effect = Effect::known(PUSH.union(VENDOR), "write to a wiki's repository");
const MIRROR: Effect = Effect::known(PUSH.union(VENDOR), "mirror or import a repository");
const DELETE_REPOSITORY: Effect = Effect::known(PUSH.union(VENDOR), "delete a repository");
/// A branch's name may hold slashes, and so may end like the address of its own protection.
const BRANCH_OR_SETTINGS: Effect =
    Effect::unreadable(PUSH.union(VENDOR), "change a branch or its protection");

pub(super) const GITHUB_AND_GITEA: Table = Table {
    roots: &["repos/*/*", "repositories/#"],
    rules: &[
        rule(M::UNSAFE, "pulls", OPEN_PR),
        rule(M::UNSAFE, "pulls/*/merge|merge-async", MERGE_PR),
        rule(M::UNSAFE, "pulls/*/update-branch|update", UPDATE_PR_BRANCH),
        rule(
            M::UNSAFE,
            "pulls/*/codespaces",
            Effect::known(VENDOR, "start a codespace"),
        ),
        rule(M::UNSAFE, "pulls/**", EDIT_PR),
        rule(M::UNSAFE, "issues", WRITE_ISSUE),
        // Every pull request is also an issue with the same number.
        rule(M::UNSAFE, "issues/**", ISSUE_OR_PR),
        rule(M::UNSAFE, "contents|diffpatch/**", WRITE_CONTENTS),
        rule(M::UNSAFE, "git/refs|ref|tags/**", CHANGE_REF),
        rule(M::UNSAFE, "git/**", WRITE_CONTENTS),
        rule(
            M::UNSAFE,
            "code-scanning/alerts/*/autofix/commits",
            WRITE_CONTENTS,
        ),
        rule(M::UNSAFE, "branches/*/protection/**", BRANCH_OR_SETTINGS),
        rule(M::UNSAFE, "branches/*/*/protection/**", BRANCH_OR_SETTINGS),
        rule(
            M::UNSAFE,
            "branches|tags|merges|merge-upstream|sync_fork/**",
            CHANGE_REF,
        ),
        rule(M::UNSAFE, "releases", RELEASE),
        rule(M::POST.or(M::OTHER), "releases/#", RELEASE),
        rule(M::UNSAFE, "wiki/**", WIKI),
        rule(
            M::UNSAFE,
            "mirror-sync|push_mirrors|push_mirrors-sync|import",
            MIRROR,
        ),
        rule(M::DELETE, "", DELETE_REPOSITORY),
    ],
};

pub(super) const GITLAB: Table = Table {
    roots: &["api/v4|v3"],
    rules: &[
        by_body(M::UNSAFE, "projects/*/merge_requests", open_merge_request),
        rule(M::UNSAFE, "projects/*/merge_requests/*/merge", MERGE_PR),
        rule(M::UNSAFE, "projects/*/merge_trains/**", MERGE_PR),
        rule(
            M::UNSAFE,
            "projects/*/merge_requests/*/rebase",
            UPDATE_PR_BRANCH,
        ),
        rule(M::UNSAFE, "suggestions/**", UPDATE_PR_BRANCH),
        by_body(M::UNSAFE, "projects/*/merge_requests/*", edit_merge_request),
        by_body(
            M::UNSAFE,
            "projects/*/merge_requests/*/notes|discussions|draft_notes/**",
            edit_merge_request,
        ),
        rule(M::UNSAFE, "projects/*/merge_requests/**", EDIT_PR),
        by_body(M::UNSAFE, "projects/*/issues", write_issue),
        by_body(M::UNSAFE, "projects/*/issues/*", write_issue),
        by_body(
            M::UNSAFE,
            "projects/*/issues/*/notes|discussions/**",
            write_issue,
        ),
        rule(M::UNSAFE, "projects/*/issues/**", WRITE_ISSUE),
        by_body(
            M::UNSAFE,
            "projects/*/repository/commits/*/comments|discussions/**",
            comment_on_commit,
        ),
        rule(
            M::UNSAFE,
            "projects/*/repository/branches/*/protect|unprotect",
            SETTINGS,
        ),
        rule(
            M::UNSAFE,
            "projects/*/repository/branches|tags|merged_branches/**",
            CHANGE_REF,
        ),
        rule(M::UNSAFE, "projects/*/repository/**", WRITE_CONTENTS),
        rule(M::UNSAFE, "projects/*/releases", RELEASE),
        rule(M::UNSAFE, "projects|groups/*/wikis/**", WIKI),
        rule(M::UNSAFE, "projects/*/mirror|remote_mirrors/**", MIRROR),
        rule(M::DELETE, "projects|groups/*", DELETE_REPOSITORY),
    ],
};

const RENDER: Effect = Effect::read("render Markdown");
const RELEASE_NOTES: Effect = Effect::read("draft release notes");

/// POSTs that only read or compute text. Gitea and GitLab may be installed one folder down.
pub(super) const RENDERING: Table = Table {
    roots: &[],
    rules: &[
        rule(M::POST, "markdown", RENDER),
        rule(M::POST, "markdown/raw", RENDER),
        rule(M::POST, "api/v1|v3|v4/markdown|markup", RENDER),
        rule(M::POST, "api/v1|v3/markdown/raw", RENDER),
        rule(M::POST, "*/api/v1|v4/markdown|markup", RENDER),
        rule(M::POST, "*/api/v1/markdown/raw", RENDER),
        rule(
            M::POST,
            "api/v1/repos/*/*/file-contents",
            Effect::read("read several files"),
        ),
        rule(M::POST, "repos/*/*/releases/generate-notes", RELEASE_NOTES),
        rule(
            M::POST,
            "api/v3/repos/*/*/releases/generate-notes",
            RELEASE_NOTES,
        ),
    ],
};
