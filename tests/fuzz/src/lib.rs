//! Each parser that Pinfold itself wrote, with what must hold for any input.

use std::fmt::{Debug, Display};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::str::FromStr;

use pinfold_policy::harness::Plan;
use pinfold_policy::network::{Endpoint, HostPattern, ReadPattern};
use pinfold_policy::request::{Body, Head, classify, normalise_path};
use pinfold_policy::{
    Bytes, ClassSet, OsText, Pattern, Policy, PolicyPath, Redactor, git, printable,
};
use pinfold_protocol::wire::Inbox;

type Parser = (fn(&[u8]), &'static [&'static str]);

/// Each check, with inputs to start from.
const PARSERS: [Parser; 7] = [
    (
        policy,
        &[
            include_str!("../../../packaging/policy.toml"),
            "version=1\nfiles.hide=['~/a']\nlimits.memory='1G'",
        ],
    ),
    (
        names,
        &[
            "*.a.test:443",
            "[::ffff:1.2.3.4]:22",
            "POST a.test/v1/*",
            "512MiB",
            "~/a/./b",
        ],
    ),
    (
        request,
        &[
            "/o/r.git/git-receive-pack\n\n\n0072 0000000000000000000000000000000000000000 1111111111111111111111111111111111111111 refs/heads/a\0push-options0000",
            "/api/graphql\nquery=%7Ba%7D\napplication/json\n{\"query\":\"mutation{...F} fragment F on M{a:updateRef(x:\\\"\\\")}\"}",
            "/graphql\n\nmultipart/form-data; boundary=b\n--b\r\nContent-Disposition: form-data; name=\"query\"\r\n\r\n{a}\r\n--b--",
            "/api/v4/projects/a%2Fb/issues/1/../1/notes.json\n_method=PUT\napplication/x-www-form-urlencoded\nbody=%2Fmerge",
            "/r.git/info/lfs/objects/batch\n\n\n{\"operation\":\"download\"}",
        ],
    ),
    (
        git_config,
        &["[core]\n\tbare = false\n[remote \"o\"] url = \"a b\" # c\n[include]\npath=~/x\\\n"],
    ),
    (
        redaction,
        &[
            "curl -u a:b https://u:p@h.test/ghp_0123456789abcdef?q=1 TOKEN='é x' \"key\": \"v\" Bearer t",
        ],
    ),
    (
        plan,
        &[
            r#"{"goal":"g","nodes":[{"key":"a","title":"t","dependsOn":["b"]},{"key":"b","title":"t","dependsOn":[]}]}"#,
        ],
    ),
    (
        framing,
        &["\x03short\n\na line that runs past the limit\nlast\n"],
    ),
];

/// The first byte picks the parser.
pub fn check(input: &[u8]) {
    if let [choice, rest @ ..] = input {
        PARSERS[usize::from(*choice) % PARSERS.len()].0(rest);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let of = |(choice, (_, seeds)): (u8, Parser)| {
        seeds
            .iter()
            .map(move |seed| [&[choice], seed.as_bytes()].concat())
    };
    (0..).zip(PARSERS).flat_map(of).collect()
}

fn policy(input: &[u8]) {
    if let Err(error) = Policy::parse(input) {
        assert!(
            (1..=input.split(|byte| *byte == b'\n').count()).contains(&error.line)
                && !error.message.is_empty()
        );
    }
}

fn names(input: &[u8]) {
    fn round_trip<T: FromStr<Err = String> + Display + Debug + PartialEq>(text: &str) {
        if let Ok(parsed) = text.parse::<T>() {
            assert_eq!(parsed.to_string().parse(), Ok(parsed));
        }
    }
    let text = String::from_utf8_lossy(input);
    for check in [
        round_trip::<Endpoint>,
        round_trip::<HostPattern>,
        round_trip::<ReadPattern>,
        round_trip::<Bytes>,
        round_trip::<PolicyPath>,
        round_trip::<Pattern>,
    ] {
        check(&text);
    }
    let bytes = OsText::from_bytes(input);
    assert_eq!(
        serde_json::from_value::<OsText>(serde_json::json!(bytes)).ok(),
        Some(bytes)
    );
    assert!(!printable(&text).contains(char::is_control));
}

fn request(input: &[u8]) {
    let [path, query, kind, bytes] = input.splitn(4, |byte| *byte == b'\n').collect::<Vec<_>>()[..]
    else {
        return;
    };
    let [path, query, kind] = [path, query, kind].map(String::from_utf8_lossy);
    let Ok(path) = normalise_path(&path) else {
        return;
    };
    assert_eq!(normalise_path(&path).as_ref(), Ok(&path));
    for (method, complete) in [
        ("GET", true),
        ("POST", true),
        ("POST", false),
        ("PUT", true),
    ] {
        let head = Head {
            method,
            path: &path,
            query: Some(&query),
            headers: &[("content-type", &kind)],
        };
        let classes = classify(&head, Body { bytes, complete }).classes;
        assert!(
            classes.without(ClassSet::READ_ON_THE_WIRE).is_empty()
                && (method != "PUT" || !classes.is_empty())
        );
    }
}

fn git_config(input: &[u8]) {
    assert!(git::config::Config::parse(input).settings.len() <= input.len());
    let history = git::harmless::History::default();
    let setup = git::harmless::Setup {
        history: &history,
        remotes: &Default::default(),
        is_shared: true,
        is_checkout: &|_| false,
    };
    // The blank line ends a value that the input's last backslash would continue.
    let harmful = [input, b"\n\n[core]\nfsmonitor = program\n"].concat();
    assert!(git::harmless::config(b"", &harmful, &setup).is_none());
    assert!(!git::harmless::steps(&[input, b"\nexec program"].concat()));
}

fn redaction(input: &[u8]) {
    let (text, mut redactor) = (String::from_utf8_lossy(input), Redactor::default());
    redactor.learn("MY_TOKEN", "§§secret§§");
    assert!(!redactor.arguments([format!("{text}§§secret§§{text}")])[0].contains("§§secret§§"));
}

fn plan(input: &[u8]) {
    let Ok(plan) = serde_json::from_slice::<Plan>(input) else {
        return;
    };
    let Ok(work) = plan.compile() else { return };
    let mut done = Vec::new();
    for wave in &work.waves {
        assert!(
            wave.iter()
                .flat_map(|node| &node.depends_on)
                .all(|key| done.contains(&key))
        );
        done.extend(wave.iter().map(|node| &node.key));
    }
    assert_eq!(done.len(), plan.nodes.len());
}

/// However the bytes are cut up, the same lines come out.
fn framing(input: &[u8]) {
    const LIMIT: usize = 16;
    let [piece, bytes @ ..] = input else { return };
    let bytes = [bytes, b"\n"].concat();
    let ((mut ours, theirs), mut inbox, mut lines) =
        (UnixStream::pair().unwrap(), Inbox::new(LIMIT), Vec::new());
    for piece in bytes.chunks(usize::from(*piece) + 1) {
        ours.write_all(piece)
            .and_then(|()| inbox.fill(&theirs))
            .unwrap();
        while let Some(line) = inbox.line() {
            lines.push(line.ok().map(Vec::from));
        }
    }
    let expected = bytes[..bytes.len() - 1].split(|byte| *byte == b'\n');
    assert_eq!(
        lines,
        expected
            .map(|line| (line.len() <= LIMIT).then(|| line.into()))
            .collect::<Vec<_>>()
    );
}
