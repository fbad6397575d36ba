//! The GraphQL mutations of GitHub and GitLab, by root field.

use super::quick_actions::{Actions, ON_COMMIT, ON_ISSUE, ON_MERGE_REQUEST};
use super::verdict::{
    CHANGE_REF, EDIT_PR, Effect, ISSUE_OR_PR, MERGE_PR, OPEN_PR, OPEN_PR_AND_BRANCH, RELEASE,
    UPDATE_PR_BRANCH, VENDOR, WRITE_CONTENTS, WRITE_ISSUE,
};

/// The first row that has the name wins. `*word` stands for any name with that word in it.
const MUTATIONS: &[(Effect, &[&str])] = &[
    (OPEN_PR, &["createPullRequest", "mergeRequestCreate"]),
    (
        OPEN_PR_AND_BRANCH,
        &[
            "revertPullRequest",
            "securityFindingCreateMergeRequest",
            "scanExecutionPolicyCommit",
        ],
    ),
    (
        MERGE_PR,
        &[
            "mergePullRequest",
            "enablePullRequestAutoMerge",
            "enqueuePullRequest",
            "mergeRequestAccept",
        ],
    ),
    (UPDATE_PR_BRANCH, &["updatePullRequestBranch"]),
    (
        CHANGE_REF,
        &[
            "createRef",
            "updateRef",
            "updateRefs",
            "deleteRef",
            "mergeBranch",
        ],
    ),
    (
        CHANGE_REF,
        &[
            "createLinkedBranch",
            "createBranch",
            "branchDelete",
            "tagCreate",
            "tagDelete",
        ],
    ),
    (
        WRITE_CONTENTS,
        &["createCommitOnBranch", "commitCreate", "projectSyncFork"],
    ),
    (
        WRITE_CONTENTS,
        &["projectBlobsRemove", "projectTextReplace"],
    ),
    // Each commits a pipeline's configuration to a new branch.
    (
        WRITE_CONTENTS,
        &[
            "configureSast",
            "configureSastIac",
            "configureSecretDetection",
        ],
    ),
    (
        WRITE_CONTENTS,
        &["configureDependencyScanning", "configureContainerScanning"],
    ),
    (RELEASE, &["releaseCreate"]),
    (OTHER, &["*PullRequestCreationCap"]),
    (
        EDIT_PR,
        &[
            "*PullRequest",
            "*mergeRequest",
            "*MergeRequest",
            "*mergeTrain",
        ],
    ),
    (
        EDIT_PR,
        &[
            "*requestReviews",
            "*ReviewThread",
            "*FileAsViewed",
            "requestCopilotCodeReview",
        ],
    ),
    (EDIT_PR, &["*DiffNote"]),
    // These take an opaque id, which may be an issue's or a pull request's.
    (
        ISSUE_OR_PR,
        &[
            "addComment",
            "*IssueComment",
            "*minimizeComment",
            "*Reaction",
        ],
    ),
    (
        ISSUE_OR_PR,
        &["*Labelable", "*Assignable", "*Lockable", "*awardEmoji"],
    ),
    (
        ISSUE_OR_PR,
        &[
            "createNote",
            "updateNote",
            "destroyNote",
            "noteConvertToThread",
        ],
    ),
    (
        ISSUE_OR_PR,
        &["createDiscussion", "discussionToggleResolve"],
    ),
    (
        WRITE_ISSUE,
        &[
            "createIssue",
            "updateIssue",
            "closeIssue",
            "reopenIssue",
            "deleteIssue",
        ],
    ),
];

const OTHER: Effect = Effect::known(VENDOR, "GraphQL mutation");

/// The mutations whose text GitLab searches for quick actions.
const WITH_QUICK_ACTIONS: &[(Actions, &[&str])] = &[
    (ON_ISSUE, &["createNote", "updateNote", "createDiscussion"]),
    (ON_ISSUE, &["createIssue", "updateIssue", "*workItem"]),
    (
        ON_MERGE_REQUEST,
        &["createNote", "updateNote", "createDiscussion", "*DiffNote"],
    ),
    (ON_MERGE_REQUEST, &["*mergeRequest"]),
    (
        ON_COMMIT,
        &["createNote", "updateNote", "createDiscussion", "*DiffNote"],
    ),
];

pub(super) fn effect(name: &str) -> Effect {
    MUTATIONS
        .iter()
        .find(|(_, names)| has(names, name))
        .map_or(OTHER, |(effect, _)| *effect)
}

pub(super) fn quick_actions(name: &str) -> impl Iterator<Item = Actions> {
    WITH_QUICK_ACTIONS
        .iter()
        .filter(|(_, names)| has(names, name))
        .map(|(actions, _)| *actions)
}

fn has(names: &[&str], name: &str) -> bool {
    names.iter().any(|it| {
        it.strip_prefix('*')
            .map_or(*it == name, |word| name.contains(word))
    })
}
