use super::*;

#[test]
fn github_and_gitea() {
    for prefix in ["", "/api/v3", "/git/api/v1"] {
        let check = |classes, lines: &str| {
            expect(
                classes,
                &lines.replace(" R", &format!(" {prefix}/repos/o/r")),
            );
        };
        check(READ, "GET R/pulls\nGET R/tarball/main\nHEAD R/contents/a");
        check(CREATE, "POST R/pulls");
        check(
            PUBLISH,
            "PATCH R/pulls/1\nPOST R/pulls/1/reviews\nDELETE R/pulls/comments/2",
        );
        check(
            MERGE,
            "PUT R/pulls/1/merge\nPUT R/pulls/1/update-branch\nPOST R/pulls/1/update",
        );
        check(
            PUSH,
            "PUT R/contents/a/b.md\nPOST R/git/trees\nPATCH R/git/refs/heads/main",
        );
        check(
            PUSH,
            "POST R/merges\nPOST R/branches/a/rename\nDELETE R/tags/v1",
        );
        check(
            VENDOR,
            "POST R/issues\nPOST R/hooks\nPATCH R\nPOST R/releases/1/assets",
        );
        check(
            VENDOR.union(PUBLISH),
            "POST R/issues/1/comments\nPATCH R/issues/1",
        );
        check(
            VENDOR.union(PUSH),
            "POST R/releases\nDELETE R\nDELETE R/branches/a/protection",
        );
    }
}

#[test]
fn gitlab() {
    for project in ["/api/v4/projects/7", "/lab/api/v4/projects/group%2Fproject"] {
        let check = |classes, lines: &str| {
            expect(classes, &lines.replace(" P", &format!(" {project}")));
        };
        check(CREATE, "POST P/merge_requests\nPOST P/merge_requests.json");
        check(
            PUBLISH,
            "PUT P/merge_requests/1\nPOST P/merge_requests/1/approve",
        );
        check(
            MERGE,
            "PUT P/merge_requests/1/merge.json\nPUT P/merge_requests/1/rebase",
        );
        check(
            PUSH,
            "POST P/repository/commits\nPUT P/repository/files/a%2Fb.md",
        );
        check(
            VENDOR,
            "POST P/issues/1/notes\nPOST P/repository/commits/a/comments",
        );
    }
    expect(MERGE, "PUT /api/v4/suggestions/5/apply");
}

#[test]
fn committing_a_package_file_is_only_a_push() {
    expect(
        PUSH,
        "PUT /repos/o/r/contents/a.jar\nPUT /api/v4/projects/7/repository/files/a.whl",
    );
}

#[test]
fn quick_actions_count() {
    let note = "POST /api/v4/projects/7/merge_requests/1/notes";
    let issue = "POST /api/v4/projects/7/issues";
    let text = |line, text: &str| send(line, &[JSON], json!({"body": text}).to_string()).classes;
    assert_eq!(text(note, "Please /merge it\n/merge_later"), PUBLISH);
    assert_eq!(text(note, "Fine.\r\n/ME\rRGE"), MERGE);
    assert_eq!(text(issue, "/merge"), VENDOR);
    assert_eq!(
        text(issue, "/create_merge_request a"),
        VENDOR.union(CREATE).union(PUSH)
    );
    assert_eq!(send(note, &[FORM], "body=ok%0A%2Frebase").classes, MERGE);
    expect(MERGE, &format!("{note}?body=/merge"));
    let verdict = send(note, &[("content-type", "application/xml")], "<body/>");
    assert_eq!((verdict.classes, verdict.shape), (MERGE, Shape::Unreadable));
}

#[test]
fn only_listed_posts_are_reads() {
    expect(
        READ,
        "POST /markdown
             POST /api/v3/markdown/raw
             POST /lab/api/v4/markdown
             POST /repos/o/r/releases/generate-notes
             POST /-/npm/v1/security/advisories/bulk
             POST /mirror/npm/-/npm/v1/security/audits/quick",
    );
    expect(
        VENDOR,
        "PUT /markdown\nPOST /notes/markdown\nPOST /markdown.php",
    );
    expect(
        PUSH,
        "POST /api/v1/repos/o/r/contents/-/npm/v1/security/audits",
    );
}

#[test]
fn other_writes_are_unknown_and_stream() {
    for line in [
        "POST /v1/messages",
        "POST /v1/projects/p/models/m:run",
        "POST /",
        "PURGE /a",
    ] {
        for headers in [&[JSON][..], &[("content-type", "multipart/form-data")], &[]] {
            let verdict = send(line, headers, "");
            assert_eq!(
                (verdict.classes, verdict.shape),
                (VENDOR, Shape::UnknownWrite)
            );
            assert!(!with_head(line, headers, needs_body));
        }
    }
}

#[test]
fn a_comment_on_a_commit_can_make_a_tag() {
    let line = "POST /api/v4/projects/1/repository/commits/abc/discussions";
    assert_eq!(
        send(line, &[FORM], "body=/tag+v9").classes,
        VENDOR.union(PUSH)
    );
    assert_eq!(send(line, &[FORM], "body=a+tag").classes, VENDOR);
}

#[test]
fn reads_that_look_like_writes() {
    expect(
        READ,
        "POST /api/v1/repos/o/r/file-contents\nGET /docs/graphql?query=mutation",
    );
}

#[test]
fn a_forges_own_name_for_a_call_comes_first() {
    let verdict = send("DELETE /repos/o/r/git/refs/heads/topic", &[], "");
    assert_eq!(verdict.operation, "change a branch or tag");
}
