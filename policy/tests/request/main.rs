//! The request classifier, through its public interface.

use std::io::Write;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use pinfold_policy::request::{
    BadPath, Body, Head, MAX_BODY, Shape, Verdict, classify, is_push_preamble, needs_body,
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
const LFS: Header = (
    "content-type",
    "application/vnd.git-lfs+json; charset=utf-8",
);
const FETCH: Header = ("content-type", "application/x-git-upload-pack-request");
const GZIP: Header = ("content-encoding", "gzip");

fn with_head<T>(line: &str, headers: &[Header], then: impl FnOnce(&Head) -> T) -> T {
    let (method, target) = line.split_once(' ').unwrap();
    let (path, query) = target
        .split_once('?')
        .map_or((target, None), |(p, q)| (p, Some(q)));
    then(&Head {
        method,
        path: &normalise_path(path).unwrap(),
        query,
        headers,
    })
}

/// Classifies as the gateway does: with the start of the body, and only if it is asked for.
fn send(line: &str, headers: &[Header], body: impl AsRef<[u8]>) -> Verdict {
    with_head(line, headers, |head| {
        let all = if needs_body(head) { body.as_ref() } else { &[] };
        let bytes = &all[..all.len().min(MAX_BODY)];
        classify(
            head,
            Body {
                bytes,
                complete: bytes.len() == all.len(),
            },
        )
    })
}

/// Checks requests given one to a line, each with an empty JSON body.
#[track_caller]
fn expect(classes: ClassSet, lines: &str) {
    for line in lines.lines().map(str::trim) {
        assert_eq!(
            send(line, &[JSON], "{}").classes.to_string(),
            classes.to_string(),
            "{line}"
        );
    }
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

mod paths;

mod git;

mod rest;

mod graphql;

mod packages;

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
