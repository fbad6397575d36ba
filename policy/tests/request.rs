//! The request classifier, through its public interface.

use std::io::Write;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use pinfold_policy::request::{
    BadPath, Body, Head, MAX_BODY, Shape, Verdict, classify, is_push_advertisement, needs_body,
    normalise_path,
};
use pinfold_policy::{ClassSet, EffectClass};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

const READ: ClassSet = ClassSet::NONE;
const PUSH: ClassSet = ClassSet::of(&[EffectClass::GitPush]);
const CREATE: ClassSet = ClassSet::of(&[EffectClass::PrCreate]);
const PUBLISH: ClassSet = ClassSet::of(&[EffectClass::PrPublish]);
const VENDOR: ClassSet = ClassSet::of(&[EffectClass::VendorSyncWrite]);
const INSTALL: ClassSet = ClassSet::of(&[EffectClass::PackageInstall]);
const MERGE: ClassSet = PUBLISH.union(PUSH);
const ANY_WRITE: ClassSet = MERGE.union(CREATE).union(VENDOR);

type Header<'a> = (&'a str, &'a str);
const JSON: Header = ("content-type", "application/json");
const FORM: Header = ("content-type", "application/x-www-form-urlencoded");
const LFS: Header = ("content-type", "application/vnd.git-lfs+json; charset=utf-8");
const FETCH: Header = ("content-type", "application/x-git-upload-pack-request");
const GZIP: Header = ("content-encoding", "gzip");

fn with_head<T>(line: &str, headers: &[Header], then: impl FnOnce(&Head) -> T) -> T {
    let (method, target) = line.split_once(' ').unwrap();
    let (path, query) = target.split_once('?').map_or((target, None), |(p, q)| (p, Some(q)));
    then(&Head { method, path: &normalise_path(path).unwrap(), query, headers })
}

/// Classifies as the gateway does: with the start of the body, and only if it is asked for.
fn send(line: &str, headers: &[Header], body: impl AsRef<[u8]>) -> Verdict {
    with_head(line, headers, |head| {
        let all = if needs_body(head) { body.as_ref() } else { &[] };
        let bytes = &all[..all.len().min(MAX_BODY)];
        classify(head, Body { bytes, complete: bytes.len() == all.len() })
    })
}

/// Checks requests given one to a line, each with an empty JSON body.
#[track_caller]
fn expect(classes: ClassSet, lines: &str) {
    for line in lines.lines().map(str::trim) {
        assert_eq!(send(line, &[JSON], "{}").classes.to_string(), classes.to_string(), "{line}");
    }
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

mod paths {
    use super::*;

    #[test]
    fn what_servers_rely_on_is_kept() {
        for path in
            ["/", "/@scope%2fname", "/p/group%2Fproject/", "/web/1/https://a.test/", "/a;b=C"]
        {
            assert_eq!(normalise_path(path).unwrap(), path);
        }
    }

    #[test]
    fn dot_segments_and_needless_escapes_are_resolved() {
        for (raw, path) in [
            ("/a/./b/../c", "/a/c"),
            ("/a/%2e%2E/b", "/b"),
            ("/../../a", "/a"),
            ("/a/b/..", "/a/"),
            ("/a/..", "/"),
            ("//a/%70ulls", "/a/pulls"),
            ("/a/..//b", "/b"),
            ("/é", "/%C3%A9"),
        ] {
            assert_eq!(normalise_path(raw).unwrap(), path);
        }
    }

    #[test]
    fn ambiguity_is_refused() {
        for path in ["/a/..%2fb", "/a/..;/b", "/a%5c..%5cb", "/a/%252e%252e/b", "/a%2f.%2fb"] {
            assert_eq!(normalise_path(path), Err(BadPath::HiddenDotSegment), "{path}");
        }
        for path in ["", "*", "a", "/%", "/%é", "/%u002e", "/%00", "/a%0a", "/a\\b", "/a b", "/a#"]
        {
            assert!(normalise_path(path).is_err(), "{path}");
        }
        assert_eq!(normalise_path(&"/a".repeat(9000)), Err(BadPath::TooLong));
    }

    #[test]
    fn lenient_spellings_keep_their_class() {
        expect(
            CREATE,
            "POST /REPOS/o/r/Pulls
             POST /repos//o/r/pulls/
             POST /repos/o/r/%70ulls
             POST /repos;a/o/r/pulls;b=c
             POST /repos/o/r/pulls.json
             POST /repos/o%2Fr/pulls
             POST /repos/o/r/%2570ulls
             POST /repos/o/r/pulls%3F/x
             POST /repos/o/r/issues/../pulls
             POST /repositories/42/pulls
             post /repos/o/r/pulls
             GET /repos/o/r/pulls?_method=post",
        );
    }

    #[test]
    fn overrides_add_to_the_request_and_never_replace_it() {
        for name in ["x-http-method-override", "x-http-method", "x_method_override"] {
            assert_eq!(send("GET /repos/o/r/pulls/1/merge", &[(name, "PUT")], "").classes, MERGE);
            assert_eq!(send("POST /repos/o/r/pulls", &[(name, "GET")], "").classes, CREATE);
            assert_eq!(send("POST /markdown", &[(name, "PUT")], "").classes, VENDOR);
        }
        assert!(
            send("POST /api/v4/projects/1", &[FORM], "_method=delete")
                .classes
                .contains(EffectClass::GitPush)
        );
        assert_eq!(send("POST /markdown", &[("x-original-url", "/x")], "").classes, ANY_WRITE);
    }
}

mod git {
    use super::*;

    const RECEIVE: &str = "POST /any/prefix/r.git/git-receive-pack";

    fn packet(line: &str) -> String {
        format!("{:04x}{line}", line.len() + 4)
    }

    fn update(name: &str) -> String {
        format!("{} {} {name}", "0".repeat(40), "a".repeat(40))
    }

    fn push(refs: &[&str], options: &[&str]) -> String {
        let mut body: String =
            refs.iter().map(|name| packet(&(update(name) + "\0 push-options"))).collect();
        if !options.is_empty() {
            body += "0000";
            body.extend(options.iter().map(|option| packet(option)));
        }
        body + "0000PACK"
    }

    #[test]
    fn a_fetch_is_a_read() {
        expect(READ, "GET /o/r.git/info/refs?service=git-upload-pack\nPROPFIND /r.git/");
        let want = packet(&format!("want {}\n", "a".repeat(40)));
        for path in ["/o/r", "/repos/team/r.git", "/My%20Project/_git/r"] {
            let line = format!("POST {path}/git-upload-pack");
            for body in [&want, "0014command=ls-refs\n0000", "0000"] {
                assert_eq!(send(&line, &[FETCH], body).classes, READ, "{line}");
                assert_eq!(send(&line, &[FETCH, GZIP], gzip(body)).classes, READ, "{line}");
            }
        }
    }

    #[test]
    fn a_write_cannot_pass_as_a_fetch() {
        for (line, body, classes) in [
            ("PUT /repos/o/r/contents/git-upload-pack", "0000", PUSH),
            ("POST /api/v1/repos/o/r/contents/git-upload-pack", "0000", PUSH),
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
        for query in ["service=git-receive-pack", "service=x&service=git-%72eceive-pack"] {
            let line = format!("GET /r/info/refs?{query}");
            assert!(with_head(&line, &[], is_push_advertisement));
            expect(PUSH, &line);
        }
        assert!(!with_head("GET /r/info/refs?service=git-upload-pack", &[], is_push_advertisement));
        assert!(!with_head(RECEIVE, &[], is_push_advertisement));
    }

    #[test]
    fn a_push_names_its_refs() {
        let refs = ["refs/heads/main", "refs/tags/v1"];
        let body = packet(&format!("shallow {}", "b".repeat(40))) + &push(&refs, &[]);
        let large = body.clone() + &"x".repeat(2 * MAX_BODY);
        let zipped = gzip(&large);
        let cut = Body { bytes: &zipped[..zipped.len() / 4], complete: false };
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
        assert_eq!(send(RECEIVE, &[], push(&["a\x1b"], &[])).refs, ["a\u{fffd}"]);
    }

    #[test]
    fn a_push_may_open_or_merge_a_pull_request() {
        let classes = |refs: &[&str], options| send(RECEIVE, &[], push(refs, options)).classes;
        let main = ["refs/heads/main"];
        assert_eq!(classes(&main, &["ci.skip"]), PUSH);
        assert_eq!(classes(&main, &["merge_request.create"]), PUSH.union(CREATE));
        assert_eq!(classes(&main, &[". mr . create=1"]), PUSH.union(CREATE));
        assert_eq!(classes(&main, &["merge_request.auto_merge"]), MERGE);

        let mut many = vec!["refs/heads/a"; 100];
        many.push("refs/for/main");
        let verdict = send(RECEIVE, &[], push(&many, &[]));
        assert_eq!((verdict.classes, verdict.refs.len()), (PUSH.union(CREATE), 64));

        let lines = ["push-cert\0", "nonce 1\n\n", &update("refs/f"), "or/x\n", "push-cert-end\n"];
        let signed = send(RECEIVE, &[], lines.map(packet).concat() + "0000PACK");
        assert_eq!((signed.classes, signed.refs), (PUSH.union(CREATE), vec!["refs/for/x".into()]));
    }

    #[test]
    fn an_unreadable_push_is_all_that_it_might_be() {
        let verdict = send(RECEIVE, &[], push(&vec!["refs/heads/a"; 12_000], &[]));
        assert_eq!((verdict.classes, verdict.shape), (MERGE.union(CREATE), Shape::Unreadable));
        assert_eq!(send(RECEIVE, &[], "junk").classes, ANY_WRITE);
        assert_eq!(send(RECEIVE, &[("content-encoding", "br")], "0000").classes, ANY_WRITE);
    }

    #[test]
    fn webdav_pushes() {
        expect(
            PUSH,
            "LOCK /r/refs/heads/main\nPUT /r/info/refs\nMKCOL /r/objects/ab/\nPUT /r.git/HEAD",
        );
        expect(PUSH, &format!("MOVE /r/objects/ab/{}_token", "c".repeat(38)));
    }

    #[test]
    fn lfs_goes_by_direction() {
        let batch = "POST /o/r.git/info/lfs/objects/batch";
        let download = r#"{"operation":"download","objects":[{"oid":"a","size":1}]}"#;
        for (line, body, classes) in [
            (batch, download, READ),
            ("POST /store/objects/batch", download, READ),
            (batch, r#"{"operation":"upload"}"#, PUSH),
            (batch, r#"{"operation":"download","Operation":"upload"}"#, PUSH),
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
        assert_eq!(send(&store, &[("user-agent", "git-lfs/3.6")], "").classes, PUSH);
        expect(VENDOR, &store);
    }
}

mod rest {
    use super::*;

    #[test]
    fn github_and_gitea() {
        for prefix in ["", "/api/v3", "/git/api/v1"] {
            let check = |classes, lines: &str| {
                expect(classes, &lines.replace(" R", &format!(" {prefix}/repos/o/r")));
            };
            check(READ, "GET R/pulls\nGET R/tarball/main\nHEAD R/contents/a");
            check(CREATE, "POST R/pulls");
            check(PUBLISH, "PATCH R/pulls/1\nPOST R/pulls/1/reviews\nDELETE R/pulls/comments/2");
            check(MERGE, "PUT R/pulls/1/merge\nPUT R/pulls/1/update-branch\nPOST R/pulls/1/update");
            check(PUSH, "PUT R/contents/a/b.md\nPOST R/git/trees\nPATCH R/git/refs/heads/main");
            check(PUSH, "POST R/merges\nPOST R/branches/a/rename\nDELETE R/tags/v1");
            check(VENDOR, "POST R/issues\nPOST R/hooks\nPATCH R\nPOST R/releases/1/assets");
            check(VENDOR.union(PUBLISH), "POST R/issues/1/comments\nPATCH R/issues/1");
            check(VENDOR.union(PUSH), "POST R/releases\nDELETE R\nDELETE R/branches/a/protection");
        }
    }

    #[test]
    fn gitlab() {
        for project in ["/api/v4/projects/7", "/lab/api/v4/projects/group%2Fproject"] {
            let check = |classes, lines: &str| {
                expect(classes, &lines.replace(" P", &format!(" {project}")));
            };
            check(CREATE, "POST P/merge_requests\nPOST P/merge_requests.json");
            check(PUBLISH, "PUT P/merge_requests/1\nPOST P/merge_requests/1/approve");
            check(MERGE, "PUT P/merge_requests/1/merge.json\nPUT P/merge_requests/1/rebase");
            check(PUSH, "POST P/repository/commits\nPUT P/repository/files/a%2Fb.md");
            check(VENDOR, "POST P/issues/1/notes\nPOST P/repository/commits/a/comments");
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
        let text =
            |line, text: &str| send(line, &[JSON], json!({"body": text}).to_string()).classes;
        assert_eq!(text(note, "Please /merge it\n/merge_later"), PUBLISH);
        assert_eq!(text(note, "Fine.\r\n/ME\rRGE"), MERGE);
        assert_eq!(text(issue, "/merge"), VENDOR);
        assert_eq!(text(issue, "/create_merge_request a"), VENDOR.union(CREATE).union(PUSH));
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
        expect(VENDOR, "PUT /markdown\nPOST /notes/markdown\nPOST /markdown.php");
        expect(PUSH, "POST /api/v1/repos/o/r/contents/-/npm/v1/security/audits");
    }

    #[test]
    fn other_writes_are_unknown_and_stream() {
        for line in ["POST /v1/messages", "POST /v1/projects/p/models/m:run", "POST /", "PURGE /a"]
        {
            for headers in [&[JSON][..], &[("content-type", "multipart/form-data")], &[]] {
                let verdict = send(line, headers, "");
                assert_eq!((verdict.classes, verdict.shape), (VENDOR, Shape::UnknownWrite));
                assert!(!with_head(line, headers, needs_body));
            }
        }
    }
}

mod graphql {
    use super::*;

    const POST: &str = "POST /graphql";
    const OPEN: &str = "mutation{createPullRequest{id}}";

    fn document(source: &str) -> Verdict {
        send(POST, &[JSON], json!({"query": source}).to_string())
    }

    #[test]
    fn root_fields_decide() {
        for (source, classes) in [
            ("{ viewer { login } }", READ),
            ("query mutation { createPullRequest: a(b: \"mutation{c}\") } # mutation{d}", READ),
            ("mutation Read { viewer: createPullRequest(input: {}) { id } }", CREATE),
            ("mutation { createPullRequest: createIssue { mergePullRequest } }", VENDOR),
            ("query A { a } mutation B { updateRef @skip(if: true) { id } }", PUSH),
            ("mutation { ...A } fragment A on M { ...A ... { createCommitOnBranch } }", PUSH),
            (
                "mutation { ...A } fragment A on M { __typename } fragment A on M { deleteRef }",
                PUSH,
            ),
            ("mutation { enablePullRequestAutoMerge }", MERGE),
            ("mutation { mergeRequestAccept }", MERGE),
            ("mutation { addPullRequestReview mergeRequestSetDraft }", PUBLISH),
            ("mutation { addComment }", PUBLISH.union(VENDOR)),
            ("mutation { revertPullRequest }", CREATE.union(PUSH)),
        ] {
            assert_eq!(document(source).classes, classes, "{source}");
        }
        assert_eq!(document("mutation { addStar }").shape, Shape::Known);
    }

    #[test]
    fn a_document_is_found_wherever_a_server_would_look() {
        let read = r#"{"query":"{a}"}"#;
        let open = json!({"query": OPEN}).to_string();
        let multipart = ("content-type", "multipart/form-data; boundary=b");
        let part = |name, value| {
            format!(
                "--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n--b--\r\n"
            )
        };
        for (line, header, body) in [
            ("POST /api/graphql.json", JSON, open.clone()),
            (POST, FORM, open.clone()),
            (POST, JSON, format!("[{read},{open}]")),
            (POST, JSON, format!(r#"{{"query":"{{a}}","_json":[{open}]}}"#)),
            (POST, JSON, format!(r#"{{"query":"{OPEN}","query":"{{a}}"}}"#)),
            (POST, JSON, format!(r#"{{"query":"{{a}}","\u0051uery":"{OPEN}"}}"#)),
            (POST, FORM, format!("query={OPEN}")),
            (POST, FORM, format!("query={{a}}&_json[][query]={OPEN}")),
            (POST, FORM, format!(r#"{{"query":"{{a}}","variables":{{"a":"&query={OPEN}&"}}}}"#)),
            (POST, ("content-type", "application/graphql"), OPEN.into()),
            (POST, multipart, part("query", OPEN)),
            (POST, multipart, part("operations", &open)),
            (&format!("{POST}?query={OPEN}"), JSON, read.into()),
            (&format!("GET /graphql?a=b;query={OPEN}"), JSON, String::new()),
            ("GET /graphql", JSON, open.clone()),
        ] {
            assert_eq!(send(line, &[header], &body).classes, CREATE, "{line} {body}");
        }
        let mut zlib = ZlibEncoder::new(Vec::new(), Compression::fast());
        zlib.write_all(open.as_bytes()).unwrap();
        let deflate = ("content-encoding", "deflate");
        assert_eq!(send(POST, &[JSON, deflate], zlib.finish().unwrap()).classes, CREATE);
        assert_eq!(send(POST, &[JSON, GZIP], gzip(&open)).classes, CREATE);
    }

    #[test]
    fn queries_are_reads_unless_they_may_be_something_else() {
        let read = r#"{"query":"{a}","variables":{"query":"mutation"},"operationName":null}"#;
        assert_eq!(send(POST, &[FORM], read).classes, READ);
        assert_eq!(send("POST /v1/graphql", &[JSON], read).classes, READ);
        assert_eq!(send("GET /topics/graphql?query=a+b&id=1", &[], "").classes, READ);
        assert_eq!(send("PUT /bucket/graphql", &[JSON], read).classes, VENDOR);
        assert_eq!(send("POST /hooks/graphql?text=hello", &[JSON], read).classes, VENDOR);
        assert_eq!(send("POST /api/v1/repos/o/r/contents/graphql", &[JSON], read).classes, PUSH);
    }

    #[test]
    fn quick_actions_count() {
        let note = "mutation($b: String) { createNote(input: {body: $b}) { id } }";
        for variables in [json!({"b": "/merge"}), json!(r#"{"b": "ok\n\/merge"}"#)] {
            let body = json!({"query": note, "variables": variables}).to_string();
            assert_eq!(send(POST, &[JSON], body).classes, MERGE.union(VENDOR));
        }
        for literal in [r#""\u002fmerge""#, r#""""/merge""""#] {
            let source = format!("mutation {{ mergeRequestUpdate(description: {literal}) }}");
            assert_eq!(document(&source).classes, MERGE, "{source}");
        }
    }

    #[test]
    fn what_cannot_be_read_is_any_write() {
        let read = r#"{"query":"{a}"}"#;
        let padded = read.to_owned() + &" ".repeat(MAX_BODY);
        for (case, verdict) in [
            document("mutation {"),
            document("mutation { ...Missing }"),
            document("type A { b: C }"),
            document("{a} #\r{b}"),
            document(&"{a".repeat(100_000)),
            document(&format!("{{a(b:{}", "[".repeat(100_000))),
            send(POST, &[JSON], ""),
            send(POST, &[JSON], "[".repeat(100_000)),
            send(POST, &[JSON], r#"{"extensions":{"persistedQuery":{"sha256Hash":"a"}}}"#),
            send(POST, &[JSON], r#"{"query":"{a}","documentId":"a"}"#),
            send(POST, &[JSON], format!(r#"[{read},{{"hash":"a"}}]"#)),
            send(POST, &[FORM], format!("{read}&query={{a}}")),
            send(POST, &[JSON, FORM], read),
            send(POST, &[("content-type", "application/json; charset=utf-7")], read),
            send(POST, &[("content-type", "multipart/form-data; boundary=b")], "--b\nquery"),
            send(POST, &[JSON], &padded),
            send(POST, &[JSON, GZIP], gzip(&padded)),
            send(POST, &[JSON, GZIP], [gzip(read), gzip(read)].concat()),
            send(POST, &[JSON, GZIP], read),
        ]
        .iter()
        .enumerate()
        {
            assert_eq!((verdict.classes, verdict.shape), (ANY_WRITE, Shape::Unreadable), "{case}");
        }
    }
}

mod packages {
    use super::*;

    #[test]
    fn package_files_are_installs() {
        expect(
            INSTALL,
            "GET /left-pad/-/left-pad-1.3.0.tgz
             GET /mirror/@scope%2fname/-/@scope/name-1.0.0.tgz
             GET /api/packages/o/npm/name/-/1.0.0/name-1.0.0.tgz
             GET /files/a-1.0-py3-none-any.WHL?x=1
             GET /packages/ab/cd/ef/a-1.0.tar.gz
             GET /simple/a/a-1.0.zip
             GET /api/v1/crates/a/1.0.0/download
             GET /crates/a/a-1.0.0.crate
             GET /forge.test/o/r/%40v/v1.0.0.zip
             GET /maven2/org/a/1.0/a-1.0-tests.jar
             GET /org/a/1.0-SNAPSHOT/a-1.0-20240101.120000-1.jar
             GET /gems/a-1.0.gem
             GET /debian/pool/main/a/a/a_1.0_amd64.deb
             GET /channel/noarch/a-1.0-0.conda
             GET /channel/linux-64/a-1.0-0.tar.bz2",
        );
        assert_eq!(send("GET /a.tar.gz", &[("user-agent", "pip/25.0")], "").classes, INSTALL);
        expect(INSTALL.union(VENDOR), "POST /gems/a-1.0.gem");
    }

    #[test]
    fn metadata_and_ordinary_archives_are_reads() {
        expect(
            READ,
            "GET /@scope%2fname
             GET /simple/a/
             GET /files/a-1.0-py3-none-any.whl.metadata
             HEAD /files/a-1.0-py3-none-any.whl
             GET /forge.test/o/r/@v/v1.0.0.info
             GET /forge.test/o/r/@v/v1.0.0.mod
             GET /maven2/org/a/1.0/a-1.0.pom
             GET /maven2/org/a/1.0/a-1.0.jar.sha1
             GET /debian/dists/stable/main/binary-amd64/Packages.xz
             GET /channel/linux-64/repodata.json.zst
             GET /o/packages/archive/refs/tags/a-1.0.tar.gz
             GET /o/r/-/archive/main/r-main.tar.gz
             GET /o/r/releases/download/v1.0/r-1.0.tgz
             GET /o/r/releases/download/v1.0/r-1.0.jar
             GET /pub/a/1.0/a-1.0.tar.bz2",
        );
    }

    #[test]
    fn publishing_is_a_known_write() {
        for line in [
            "PUT /@scope%2fname",
            "DELETE /name/-/name-1.0.0.tgz/-rev/3",
            "PUT /-/package/name/dist-tags/latest",
            "POST /legacy/",
            "PUT /api/v1/crates/new",
            "POST /api/v1/gems",
            "PUT /maven2/org/a/1.0/a-1.0.jar",
            "PUT /api/packages/o/go/upload",
            "PUT /api/packages/o/debian/pool/stable/main/upload",
            "POST /stage/o/a/1.0/noarch/a-1.0-0.conda",
        ] {
            let verdict = send(line, &[JSON], "");
            assert_eq!((verdict.classes, verdict.shape), (VENDOR, Shape::Known), "{line}");
        }
        assert_eq!(send("PUT /name", &[("npm-command", "publish")], "").shape, Shape::Known);
    }
}

/// Text joined from the space-separated pieces.
fn joined(pieces: &'static str, most: usize) -> impl Strategy<Value = String> {
    let piece = prop::sample::select(pieces.split(' ').collect::<Vec<_>>());
    prop::collection::vec(piece, 0..most).prop_map(|pieces| pieces.concat())
}

const PATH_PIECES: &str = "/ / / . .. %2e %2f %25 2e % ; é a /repos/o/r /pulls /1 /graphql /info/refs \
    /git-receive-pack /api/v4/projects/1 /issues /lfs/objects/batch /markdown .json .whl";
const GRAPHQL_PIECES: &str = r#"{ { } } ( ) [ ] : $ @ ! ... , a a mutation query fragment on type
 extend " """ \ \u \uD800 \u{ é # 1 - ="#;

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn normalising_is_idempotent(rest in joined(PATH_PIECES, 10)) {
        if let Ok(path) = normalise_path(&format!("/{rest}")) {
            prop_assert!(path.starts_with('/') && !path.starts_with("//") && path.is_ascii());
            prop_assert!(!path.split('/').any(|segment| matches!(segment, "." | "..")));
            prop_assert_eq!(normalise_path(&path), Ok(path));
        }
    }

    #[test]
    fn verdicts_keep_their_contract(
        method in prop::sample::select(&["GET", "POST", "PUT", "DELETE"][..]),
        rest in joined(PATH_PIECES, 5),
        bytes in prop::collection::vec(any::<u8>(), 0..32),
        complete in any::<bool>(),
    ) {
        let Ok(path) = normalise_path(&format!("/{rest}")) else { return Ok(()) };
        let head = Head { method, path: &path, query: None, headers: &[] };
        let verdict = classify(&head, Body { bytes: &bytes, complete });
        prop_assert!(verdict.classes.without(ClassSet::READ_ON_THE_WIRE).is_empty());
        prop_assert!(verdict.shape != Shape::UnknownWrite || verdict.classes == VENDOR);
        prop_assert!(matches!(method, "GET" | "POST") || !verdict.classes.is_empty());
        if !needs_body(&head) {
            prop_assert_eq!(verdict, classify(&head, Body { bytes: &[], complete: true }));
        }
    }

    #[test]
    fn no_text_after_a_mutation_hides_it(rest in joined(GRAPHQL_PIECES, 12)) {
        let body = json!({"query": format!("mutation {{ updateRef }} {rest}")}).to_string();
        prop_assert!(send("POST /graphql", &[JSON], body).classes.contains(EffectClass::GitPush));
    }
}
