//! git's own transports: smart HTTP, LFS and WebDAV.

use super::body::Body;
use super::head::{Head, Methods as M};
use super::lfs;
use super::path::Segments;
use super::receive_pack::{self, Packets};
use super::rule::{Table, by_body, rule};
use super::verdict::{Effect, PUSH, UNKNOWN_WRITE, VENDOR, Verdict};

pub(super) const PUSH_ADVERTISEMENT: Effect = Effect::known(PUSH, "git push");
const DAV_PUSH: Effect = Effect::known(PUSH, "git push over WebDAV");
const LOCK: Effect = Effect::known(VENDOR, "change a Git LFS lock");

pub(super) const TRANSPORT: Table = Table {
    roots: &[],
    rules: &[
        rule(M::GET.or(M::PROBE), "**/info/refs", PUSH_ADVERTISEMENT).when(asks_to_push),
        by_body(M::UNSAFE, "**/git-receive-pack", receive_pack::judge),
        by_body(M::POST, "**/git-upload-pack", fetch).when(is_sent_as_fetch),
        by_body(M::POST, "**/git-upload-archive", archive).when(|head, _| {
            head.has_media_type("application/x-git-upload-archive-request") && head.has_no_query()
        }),
        // An LFS server may live at any address. Away from the usual one, its media type marks it.
        by_body(M::POST, "**/lfs/objects/batch", lfs::batch),
        by_body(M::POST, "**/objects/batch", lfs::batch).when(lfs::is_api_call),
        rule(
            M::POST,
            "**/locks/verify",
            Effect::read("list Git LFS locks"),
        )
        .when(|head, path| lfs::is_api_call(head, path) && head.has_no_query()),
        rule(M::UNSAFE, "**/lfs/locks/**", LOCK),
        rule(M::POST, "**/locks/**", LOCK).when(lfs::is_api_call),
        rule(M::UNSAFE, "**/info/lfs/**", lfs::UPLOAD),
        rule(M::UNSAFE, "**/lfs|gitlab-lfs/objects/**", lfs::UPLOAD),
        rule(M::POST, "**/verify", lfs::UPLOAD).when(lfs::is_api_call),
        rule(M::PUT, "**/*", lfs::UPLOAD).when(lfs::is_upload_to_storage),
        rule(
            M::STORE,
            "**/*.git/head|packed-refs|refs|objects|info/**",
            DAV_PUSH,
        ),
        rule(M::STORE, "**/info/refs", DAV_PUSH),
        rule(M::STORE, "**/refs/heads|tags/**", DAV_PUSH),
        rule(M::STORE, "**/objects/pack|info/pack*", DAV_PUSH),
        rule(M::STORE, "**/objects/*/*", DAV_PUSH).when(is_loose_object),
        rule(M::OTHER, "**/objects/*", DAV_PUSH).when(is_loose_folder),
    ],
};

fn asks_to_push(head: &Head, _: &Segments) -> bool {
    head.parameters().any(|(name, value)| {
        name.to_ascii_lowercase().contains("service")
            && value.to_ascii_lowercase().contains("receive-pack")
    })
}

fn is_sent_as_fetch(head: &Head, _: &Segments) -> bool {
    head.has_media_type("application/x-git-upload-pack-request") && head.has_no_query()
}

/// Many APIs ignore the content type and end a path with a name that the client picks, so the body
/// must open as a fetch does.
fn fetch(head: &Head, body: Body) -> Verdict {
    const OPENINGS: &[&str] = &[
        "want ",
        "command=",
        "agent=",
        "object-format=",
        "session-id=",
    ];
    let is_fetch = body
        .decode(head)
        .is_some_and(|body| match Packets(&body.bytes).next_line() {
            Ok(Some(line)) => OPENINGS
                .iter()
                .any(|opening| line.starts_with(opening.as_bytes())),
            Ok(None) => body.complete && body.bytes.len() == 4,
            Err(_) => body.complete && body.bytes.is_empty(),
        });
    if is_fetch {
        Effect::read("git fetch")
    } else {
        UNKNOWN_WRITE
    }
    .into()
}

fn archive(head: &Head, body: Body) -> Verdict {
    let is_archive = body.decode(head).is_some_and(|body| {
        matches!(Packets(&body.bytes).next_line(), Ok(Some(line)) if line.starts_with(b"argument "))
    });
    if is_archive {
        Effect::read("git archive")
    } else {
        UNKNOWN_WRITE
    }
    .into()
}

/// git writes an object under a longer temporary name and then moves it.
fn is_loose_object(_: &Head, path: &Segments) -> bool {
    let [.., folder, name] = path else {
        return false;
    };
    is_hex(folder, 2) && name.get(..38).is_some_and(|id| is_hex(id, 38))
}

fn is_loose_folder(head: &Head, path: &Segments) -> bool {
    head.method == "MKCOL" && path.last().is_some_and(|folder| is_hex(folder, 2))
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
