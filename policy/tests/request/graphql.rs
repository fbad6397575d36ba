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
        (
            "query mutation { createPullRequest: a(b: \"mutation{c}\") } # mutation{d}",
            READ,
        ),
        (
            "mutation Read { viewer: createPullRequest(input: {}) { id } }",
            CREATE,
        ),
        (
            "mutation { createPullRequest: createIssue { mergePullRequest } }",
            VENDOR,
        ),
        (
            "query A { a } mutation B { updateRef @skip(if: true) { id } }",
            PUSH,
        ),
        (
            "mutation { ...A } fragment A on M { ...A ... { createCommitOnBranch } }",
            PUSH,
        ),
        (
            "mutation { ...A } fragment A on M { __typename } fragment A on M { deleteRef }",
            PUSH,
        ),
        ("mutation { enablePullRequestAutoMerge }", MERGE),
        ("mutation { mergeRequestAccept }", MERGE),
        (
            "mutation { addPullRequestReview mergeRequestSetDraft }",
            PUBLISH,
        ),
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
        (
            POST,
            JSON,
            format!(r#"{{"query":"{{a}}","_json":[{open}]}}"#),
        ),
        (
            POST,
            JSON,
            format!(r#"{{"query":"{OPEN}","query":"{{a}}"}}"#),
        ),
        (
            POST,
            JSON,
            format!(r#"{{"query":"{{a}}","\u0051uery":"{OPEN}"}}"#),
        ),
        (POST, FORM, format!("query={OPEN}")),
        (POST, FORM, format!("query={{a}}&_json[][query]={OPEN}")),
        (
            POST,
            FORM,
            format!(r#"{{"query":"{{a}}","variables":{{"a":"&query={OPEN}&"}}}}"#),
        ),
        (POST, ("content-type", "application/graphql"), OPEN.into()),
        (POST, multipart, part("query", OPEN)),
        (POST, multipart, part("operations", &open)),
        (&format!("{POST}?query={OPEN}"), JSON, read.into()),
        (
            &format!("GET /graphql?a=b;query={OPEN}"),
            JSON,
            String::new(),
        ),
        ("GET /graphql", JSON, open.clone()),
    ] {
        assert_eq!(
            send(line, &[header], &body).classes,
            CREATE,
            "{line} {body}"
        );
    }
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::fast());
    zlib.write_all(open.as_bytes()).unwrap();
    let deflate = ("content-encoding", "deflate");
    assert_eq!(
        send(POST, &[JSON, deflate], zlib.finish().unwrap()).classes,
        CREATE
    );
    assert_eq!(send(POST, &[JSON, GZIP], gzip(&open)).classes, CREATE);
}

#[test]
fn queries_are_reads_unless_they_may_be_something_else() {
    let read = r#"{"query":"{a}","variables":{"query":"mutation"},"operationName":null}"#;
    assert_eq!(send(POST, &[FORM], read).classes, READ);
    assert_eq!(send("POST /v1/graphql", &[JSON], read).classes, READ);
    assert_eq!(
        send("GET /topics/graphql?query=a+b&id=1", &[], "").classes,
        READ
    );
    assert_eq!(send("PUT /bucket/graphql", &[JSON], read).classes, VENDOR);
    assert_eq!(
        send("POST /hooks/graphql?text=hello", &[JSON], read).classes,
        VENDOR
    );
    assert_eq!(
        send("POST /api/v1/repos/o/r/contents/graphql", &[JSON], read).classes,
        PUSH
    );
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
        send(
            POST,
            &[JSON],
            r#"{"extensions":{"persistedQuery":{"sha256Hash":"a"}}}"#,
        ),
        send(POST, &[JSON], r#"{"query":"{a}","documentId":"a"}"#),
        send(POST, &[JSON], format!(r#"[{read},{{"hash":"a"}}]"#)),
        send(POST, &[FORM], format!("{read}&query={{a}}")),
        send(POST, &[JSON, FORM], read),
        send(
            POST,
            &[("content-type", "application/json; charset=utf-7")],
            read,
        ),
        send(
            POST,
            &[("content-type", "multipart/form-data; boundary=b")],
            "--b\nquery",
        ),
        send(POST, &[JSON], &padded),
        send(POST, &[JSON, GZIP], gzip(&padded)),
        send(POST, &[JSON, GZIP], [gzip(read), gzip(read)].concat()),
        send(POST, &[JSON, GZIP], read),
    ]
    .iter()
    .enumerate()
    {
        assert_eq!(
            (verdict.classes, verdict.shape),
            (ANY_WRITE, Shape::Unreadable),
            "{case}"
        );
    }
}
