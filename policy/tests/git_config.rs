//! The reader of git's config, against git itself.

use std::io::Write;
use std::process::{Command, Stdio};

use pinfold_policy::git::config::Config;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{self, RngSeed, TestRunner};

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "\n[core]", "\n[a \"B\"]", "\n[a.B]", "[a \"x]#\"]", "[a  \"q\\\"\"]", "\nkey", "\nKey-2 = ", "\nk=v", "\nk=v", "\n", "\r\n", "\r",
    " ", " ", "\"", "\"a ;\"", "\\\n", "\\\\", "\\n", "\\\"", "\\", "#", ";", "=", "v", "é", "[", "]", "\x0b",
];

/// What `git config --list -z` prints, if git takes the text.
fn by_git(text: &str) -> Option<Vec<u8>> {
    let mut git = Command::new("git")
        .args(["config", "--file", "-", "--list", "-z"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .expect("THIS TEST CANNOT RUN: git is not installed");
    git.stdin
        .take()
        .unwrap()
        .write_all(text.as_bytes())
        .unwrap();
    let output = git.wait_with_output().unwrap();
    output.status.success().then_some(output.stdout)
}

fn by_pinfold(text: &str) -> Option<Vec<u8>> {
    let (config, mut listed) = (Config::parse(text.as_bytes()), Vec::new());
    for setting in config.settings {
        let name = [
            Some(setting.section.into_bytes()),
            setting.subsection,
            Some(setting.key.into_bytes()),
        ];
        listed.extend(name.into_iter().flatten().collect::<Vec<_>>().join(&b'.'));
        listed.extend(
            setting
                .value
                .into_iter()
                .flat_map(|value| [b"\n".to_vec(), value].concat()),
        );
        listed.push(0);
    }
    config.is_valid.then_some(listed)
}

#[test]
fn it_finds_what_git_finds() {
    let settings = test_runner::Config {
        cases: 1500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let valid = std::cell::Cell::new(0);
    let texts = prop::collection::vec(select(PIECES), 0..10)
        .prop_map(|pieces| format!("[first]\nk={}", pieces.concat()));
    let compared = TestRunner::new(settings).run(&texts, |text| {
        // Before git 2.45, white space inside a value became blanks.
        let plain = |listed: Vec<u8>| String::from_utf8_lossy(&listed).replace('\r', " ");
        let expected = by_git(&text).map(plain);
        valid.set(valid.get() + usize::from(expected.is_some()));
        prop_assert_eq!(by_pinfold(&text).map(plain), expected);
        Ok(())
    });
    compared.unwrap();
    assert!(
        (300..1400).contains(&valid.get()),
        "{valid:?} of the texts were valid"
    );
}
