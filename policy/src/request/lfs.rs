//! Git LFS, whose one batch address serves both directions.

use super::body::Body;
use super::fields::{Fields, words};
use super::git::is_hex;
use super::head::Head;
use super::path::Segments;
use super::verdict::{Effect, PUSH, UNKNOWN_WRITE, VENDOR, Verdict};

pub(super) const UPLOAD: Effect = Effect::known(PUSH, "upload to Git LFS");
const UNREADABLE: Effect = Effect::unreadable(PUSH.union(VENDOR), "unreadable Git LFS request");
const BATCH_KEYS: &[&str] = &["operation", "objects", "transfers", "ref", "hash_algo"];

pub(super) fn is_api_call(head: &Head, _: &Segments) -> bool {
    head.has_media_type("application/vnd.git-lfs+json")
}

/// A forge may send the client to an object store, at an address that ends with the object's id.
pub(super) fn is_upload_to_storage(head: &Head, path: &Segments) -> bool {
    head.is_sent_by(&["git-lfs/"]) && path.last().is_some_and(|id| is_hex(id, 64))
}

pub(super) fn batch(head: &Head, body: Body) -> Verdict {
    let Some(fields) = Fields::read(head, body) else {
        return UNREADABLE.into();
    };
    let operations: Vec<_> = fields
        .all()
        .filter(|(name, _)| words(name).any(|word| word.eq_ignore_ascii_case("operation")))
        .map(|(_, value)| value.text())
        .collect();
    let effect = if operations.contains(&Some("upload")) {
        UPLOAD
    } else if operations.is_empty() || operations.iter().any(|it| *it != Some("download")) {
        UNREADABLE
    } else if fields
        .stated
        .iter()
        .all(|(name, _)| BATCH_KEYS.contains(&name.as_str()))
    {
        Effect::read("download from Git LFS")
    } else {
        UNKNOWN_WRITE
    };
    effect.into()
}
