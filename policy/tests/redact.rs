//! What is taken out of arguments, and what is left.

use pinfold_policy::Redactor;

#[test]
fn secrets_go() {
    let mut redactor = Redactor::default();
    redactor.learn("DEPLOY_KEY", "from-variable");
    for (text, kept) in [
        ("echo a-from-variable-b", "echo a-[redacted]-b"),
        (
            "git clone https://me:p/w@forge.test/r?x=1",
            "git clone https://[redacted]@forge.test/r?[redacted]",
        ),
        (
            "curl -u me:word -H 'Authorization: Basic abc' x",
            "curl -u [redacted] -H 'Authorization: [redacted]' x",
        ),
        (
            "API_KEY='a b' run --password word next",
            "API_KEY=[redacted] run --password [redacted] next",
        ),
        (
            "url=https://a.test,token=word",
            "url=https://a.test,token=[redacted]",
        ),
        (
            "jdbc:sql://db.test;user=me;password=word",
            "jdbc:sql://db.test;user=me;password=[redacted]",
        ),
        (
            "https://a.test/cb#access_token=word",
            "https://a.test/cb#access_token=[redacted]",
        ),
        (
            r#"-d "{\"password\":\"a b\"}" x"#,
            r#"-d "{\"password\":[redacted]}" x"#,
        ),
        (
            r#"password = "a b"; {"token" : "c"}"#,
            r#"password = [redacted]; {"token" : [redacted]}"#,
        ),
        (
            "npm config set //r.test/:_authToken word x",
            "npm config set //r.test/:_authToken [redacted] x",
        ),
        (
            "curl -ume:word -su me:word x",
            "curl -ume:[redacted] -su [redacted] x",
        ),
        (
            "login --token \\\n  word x",
            "login --token \\\n  [redacted] x",
        ),
        ("use ghp_0123456789abcdefgh.", "use [redacted]"),
    ] {
        assert_eq!(redactor.text(text), kept);
    }
    assert_eq!(
        redactor.arguments(["set", "aws_secret_access_key", "word", "-su", "me:word"]),
        [
            "set",
            "aws_secret_access_key",
            "[redacted]",
            "-su",
            "[redacted]"
        ]
    );
    assert_eq!(
        redactor.arguments(["login", "--token", "word", "-v"]),
        ["login", "--token", "[redacted]", "-v"]
    );
}

#[test]
fn ordinary_text_stays() {
    let mut redactor = Redactor::default();
    redactor.learn("KEYBOARD", "dvorak");
    for text in [
        "set dvorak",
        "grep API_KEY src",
        "pip install git+https://auth.test:8443/r#egg=name",
        "git push -u origin main",
        "npm i https://mirror.test/@scope/name",
        "grep -r token src/é",
    ] {
        assert_eq!(redactor.text(text), text);
    }
}
