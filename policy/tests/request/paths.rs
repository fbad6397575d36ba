use super::*;

#[test]
fn what_servers_rely_on_is_kept() {
    for path in [
        "/",
        "/@scope%2fname",
        "/p/group%2Fproject/",
        "/web/1/https://a.test/",
        "/a;b=C",
    ] {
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
    for path in [
        "/a/..%2fb",
        "/a/..;/b",
        "/a%5c..%5cb",
        "/a/%252e%252e/b",
        "/a%2f.%2fb",
    ] {
        assert_eq!(
            normalise_path(path),
            Err(BadPath::HiddenDotSegment),
            "{path}"
        );
    }
    for path in [
        "", "*", "a", "/%", "/%é", "/%u002e", "/%00", "/a%0a", "/a\\b", "/a b", "/a#",
    ] {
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
    for name in [
        "x-http-method-override",
        "x-http-method",
        "x_method_override",
    ] {
        assert_eq!(
            send("GET /repos/o/r/pulls/1/merge", &[(name, "PUT")], "").classes,
            MERGE
        );
        assert_eq!(
            send("POST /repos/o/r/pulls", &[(name, "GET")], "").classes,
            CREATE
        );
        assert_eq!(send("POST /markdown", &[(name, "PUT")], "").classes, VENDOR);
    }
    assert!(
        send("POST /api/v4/projects/1", &[FORM], "_method=delete")
            .classes
            .contains(EffectClass::GitPush)
    );
    assert_eq!(
        send("POST /markdown", &[("x-original-url", "/x")], "").classes,
        ANY_WRITE
    );
}
