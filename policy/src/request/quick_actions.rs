//! GitLab's quick actions: lines such as `/merge` in a description or comment, which it carries out.

use super::body::Body;
use super::fields::Fields;
use super::head::Head;
use super::verdict::{
    CHANGE_REF, EDIT_PR, Effect, MERGE_PR, OPEN_PR, OPEN_PR_AND_BRANCH, Shape, UPDATE_PR_BRANCH,
    VENDOR, Verdict, WRITE_ISSUE,
};

/// The actions that reach beyond the class of the text that holds them.
pub(super) type Actions = &'static [(&'static str, Effect)];

pub(super) const ON_ISSUE: Actions = &[("create_merge_request", OPEN_PR_AND_BRANCH)];
pub(super) const ON_COMMIT: Actions = &[("tag", CHANGE_REF)];
pub(super) const ON_MERGE_REQUEST: Actions = &[
    ("merge", MERGE_PR),
    ("ship", MERGE_PR),
    ("rebase", UPDATE_PR_BRANCH),
    ("approve", EDIT_PR),
    ("submit_review", EDIT_PR),
];

pub(super) fn write_issue(head: &Head, body: Body) -> Verdict {
    judge(WRITE_ISSUE, ON_ISSUE, head, body)
}

pub(super) fn comment_on_commit(head: &Head, body: Body) -> Verdict {
    judge(
        Effect::known(VENDOR, "comment on a commit"),
        ON_COMMIT,
        head,
        body,
    )
}

pub(super) fn open_merge_request(head: &Head, body: Body) -> Verdict {
    judge(OPEN_PR, ON_MERGE_REQUEST, head, body)
}

pub(super) fn edit_merge_request(head: &Head, body: Body) -> Verdict {
    judge(EDIT_PR, ON_MERGE_REQUEST, head, body)
}

fn judge(effect: Effect, actions: Actions, head: &Head, body: Body) -> Verdict {
    let mut verdict = Verdict::from(effect);
    let Some(fields) = Fields::read(head, body) else {
        assume_all(actions, &mut verdict);
        verdict.operation = "unreadable text that may hold a quick action";
        return verdict;
    };
    for (_, value) in fields.all() {
        value.each_text(&mut |text| scan(text, actions, &mut verdict));
    }
    verdict
}

/// Adds the actions in `text`. Markdown is not parsed, so one in a code block counts too.
pub(super) fn scan(text: &str, actions: Actions, verdict: &mut Verdict) {
    // GitLab drops carriage returns wherever they are, and folds case by Unicode's rules.
    for line in text
        .split('\n')
        .filter_map(|line| line.trim_start().strip_prefix('/'))
    {
        let word: String = line
            .chars()
            .filter(|it| *it != '\r')
            .take_while(|it| it.is_alphanumeric() || matches!(it, '_' | '/' | '-'))
            .flat_map(char::to_uppercase)
            .collect();
        if let Some((_, effect)) = actions
            .iter()
            .find(|(it, _)| it.eq_ignore_ascii_case(&word))
        {
            verdict.merge(*effect);
        }
    }
}

/// Adds every action, for text that cannot be read.
pub(super) fn assume_all(actions: Actions, verdict: &mut Verdict) {
    actions
        .iter()
        .for_each(|(_, effect)| verdict.merge(*effect));
    verdict.shape = Shape::Unreadable;
}
