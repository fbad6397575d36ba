use super::*;

const RECEIVE: &str = "POST /any/prefix/r.git/git-receive-pack";

fn packet(line: &str) -> String {
    format!("{:04x}{line}", line.len() + 4)
}

fn update(name: &str) -> String {
    format!("{} {} {name}", "0".repeat(40), "a".repeat(40))
}

fn push(refs: &[&str], options: &[&str]) -> String {
    let mut body: String = refs
        .iter()
        .map(|name| packet(&(update(name) + "\0 push-options")))
        .collect();
    if !options.is_empty() {
        body += "0000";
        body.extend(options.iter().map(|option| packet(option)));
    }
    body + "0000PACK"
}

#[test]
fn a_fetch_is_a_read() {
    expect(
        READ,
        "GET /o/r.git/info/refs?service=git-upload-pack\nPROPFIND /r.git/",
    );
    let want = packet(&format!("want {}\n", "a".repeat(40)));
    for path in ["/o/r", "/repos/team/r.git", "/My%20Project/_git/r"] {
        let line = format!("POST {path}/git-upload-pack");
        for body in [&want, "0014command=ls-refs\n0000", "0000"] {
            assert_eq!(send(&line, &[FETCH], body).classes, READ, "{line}");
            assert_eq!(
                send(&line, &[FETCH, GZIP], gzip(body)).classes,
                READ,
                "{line}"
            );
        }
    }
}

#[test]
fn a_write_cannot_pass_as_a_fetch() {
    for (line, body, classes) in [
        ("PUT /repos/o/r/contents/git-upload-pack", "0000", PUSH),
        (
            "POST /api/v1/repos/o/r/contents/git-upload-pack",
            "0000",
            PUSH,
        ),
        ("POST /repos/o/r/statuses/git-upload-pack", "{}", VENDOR),
        ("POST /hook/git-upload-pack?text=hello", "0000", VENDOR),
        ("POST /hook;/git-upload-pack", "0000", VENDOR),
        ("POST /hook%3F/git-upload-pack", "0000", VENDOR),
        ("PUT /bucket/git-upload-pack", "0000", VENDOR),
    ] {
        assert_eq!(send(line, &[FETCH], body).classes, classes, "{line}");
    }
}

#[test]
fn the_advertisement_is_a_push() {
    for query in [
        "service=git-receive-pack",
        "service=x&service=git-%72eceive-pack",
    ] {
        let line = format!("GET /r/info/refs?{query}");
        assert!(is_preamble(&line, &[], ""));
        expect(PUSH, &line);
    }
    assert!(!is_preamble(
        "GET /r/info/refs?service=git-upload-pack",
        &[],
        ""
    ));
    assert!(!is_preamble(RECEIVE, &[], ""));
}

#[test]
fn a_push_names_its_refs() {
    let refs = ["refs/heads/main", "refs/tags/v1"];
    let body = packet(&format!("shallow {}", "b".repeat(40))) + &push(&refs, &[]);
    let large = body.clone() + &"x".repeat(2 * MAX_BODY);
    let zipped = gzip(&large);
    let cut = Body {
        bytes: &zipped[..zipped.len() / 4],
        complete: false,
    };
    for verdict in [
        send(RECEIVE, &[], &body),
        send(RECEIVE, &[], &large),
        send(RECEIVE, &[GZIP], &zipped),
        with_head(RECEIVE, &[GZIP], |head| classify(head, cut)),
    ] {
        assert_eq!((verdict.classes, verdict.shape), (PUSH, Shape::Known));
        assert_eq!(verdict.operation, "git push");
        assert_eq!(verdict.refs, refs);
    }
    assert_eq!(send(RECEIVE, &[], "0000").classes, PUSH);
    assert_eq!(
        send(RECEIVE, &[], push(&["a\x1b"], &[])).refs,
        ["a\u{fffd}"]
    );
}

#[test]
fn a_push_may_open_or_merge_a_pull_request() {
    let classes = |refs: &[&str], options| send(RECEIVE, &[], push(refs, options)).classes;
    let main = ["refs/heads/main"];
    assert_eq!(classes(&main, &["ci.skip"]), PUSH);
    assert_eq!(
        classes(&main, &["merge_request.create"]),
        PUSH.union(CREATE)
    );
    assert_eq!(classes(&main, &[". mr . create=1"]), PUSH.union(CREATE));
    assert_eq!(classes(&main, &["merge_request.auto_merge"]), MERGE);

    let mut many = vec!["refs/heads/a"; 100];
    many.push("refs/for/main");
    let verdict = send(RECEIVE, &[], push(&many, &[]));
    assert_eq!(
        (verdict.classes, verdict.refs.len()),
        (PUSH.union(CREATE), 64 + 1)
    );

    let lines = [
        "push-cert\0",
        "nonce 1\n\n",
        &update("refs/f"),
        "or/x\n",
        "push-cert-end\n",
    ];
    let signed = send(RECEIVE, &[], lines.map(packet).concat() + "0000PACK");
    assert_eq!(
        (signed.classes, signed.refs),
        (PUSH.union(CREATE), vec!["refs/for/x".into()])
    );
}

#[test]
fn an_unreadable_push_is_all_that_it_might_be() {
    let verdict = send(RECEIVE, &[], push(&vec!["refs/heads/a"; 12_000], &[]));
    assert_eq!(
        (verdict.classes, verdict.shape),
        (MERGE.union(CREATE), Shape::Unreadable)
    );
    assert_eq!(send(RECEIVE, &[], "junk").classes, ANY_WRITE);
    assert_eq!(
        send(RECEIVE, &[("content-encoding", "br")], "0000").classes,
        ANY_WRITE
    );
}

#[test]
fn webdav_pushes() {
    expect(
        PUSH,
        "LOCK /r/refs/heads/main\nPUT /r/info/refs\nMKCOL /r/objects/ab/\nPUT /r.git/HEAD",
    );
    expect(
        PUSH,
        &format!("MOVE /r/objects/ab/{}_token", "c".repeat(38)),
    );
}

#[test]
fn lfs_goes_by_direction() {
    let batch = "POST /o/r.git/info/lfs/objects/batch";
    let download = r#"{"operation":"download","objects":[{"oid":"a","size":1}]}"#;
    for (line, body, classes) in [
        (batch, download, READ),
        ("POST /store/objects/batch", download, READ),
        (batch, r#"{"operation":"upload"}"#, PUSH),
        (
            batch,
            r#"{"operation":"download","Operation":"upload"}"#,
            PUSH,
        ),
        (&format!("{batch}?operation=upload"), download, PUSH),
        (batch, r#"{"operation":"download","text":"hello"}"#, VENDOR),
        (batch, "{}", PUSH.union(VENDOR)),
        ("PUT /o/r.git/gitlab-lfs/objects/abc/1", "", PUSH),
        ("PUT /o/r.git/info/lfs/objects/abc/1", "", PUSH),
        ("POST /o/r/objects/abc/verify", "{}", PUSH),
        ("POST /o/r.git/info/lfs/locks/verify", "{}", READ),
        ("POST /o/r.git/info/lfs/locks", "{}", VENDOR),
        ("POST /o/r.git/info/lfs/locks/1/unlock", "{}", VENDOR),
    ] {
        assert_eq!(send(line, &[LFS], body).classes, classes, "{line} {body}");
    }
    let store = format!("PUT /media/{}", "a".repeat(64));
    assert_eq!(
        send(&store, &[("user-agent", "git-lfs/3.6")], "").classes,
        PUSH
    );
    expect(VENDOR, &store);
}

fn is_preamble(line: &str, headers: &[Header], body: &str) -> bool {
    let body = Body {
        bytes: body.as_bytes(),
        complete: true,
    };
    with_head(line, headers, |head| is_push_preamble(head, body))
}

#[test]
fn no_write_passes_for_a_preamble() {
    let push = [("content-type", "application/x-git-receive-pack-request")];
    assert!(is_preamble(RECEIVE, &push, "0000"));
    assert!(!is_preamble(RECEIVE, &[FORM], "0000"));
    assert!(!is_preamble(
        "POST /r/git-receive-pack?content=x",
        &push,
        "0000"
    ));
    assert!(!is_preamble(
        "POST /repos/o/r/contents/git-receive-pack",
        &push,
        "0000"
    ));
    let as_get = [("x-http-method", "GET")];
    assert!(!is_preamble(
        "PUT /r/info/refs?service=git-receive-pack",
        &as_get,
        "{}"
    ));
}

#[test]
fn an_archive_is_a_read() {
    let (line, kind) = (
        "POST /r/git-upload-archive",
        [("content-type", "application/x-git-upload-archive-request")],
    );
    assert_eq!(send(line, &kind, "0012argument HEAD\n0000").classes, READ);
    assert_eq!(send(line, &kind, "{}").classes, VENDOR);
}
