//! Tells what an HTTP request does from its shape, on any host.
//!
//! Servers disagree about how to read a request, so every plausible reading is matched against the
//! tables and the verdict is their union. Only an unambiguous request can be exempted as a read.

mod body;
mod document;
mod fields;
mod forges;
mod git;
mod graphql;
mod head;
mod json;
mod lfs;
mod multipart;
mod mutations;
mod packages;
mod path;
mod pattern;
mod quick_actions;
mod receive_pack;
mod rule;
mod verdict;

pub use body::{Body, MAX_BODY};
pub use head::Head;
pub use path::{BadPath, escape_loose, normalise_path};
pub use verdict::{Shape, Verdict};

use head::Methods;
use rule::{Hit, Index};
use std::sync::LazyLock;
use verdict::{ANY_WRITE, Effect, READ, UNKNOWN_WRITE};

static INDEX: LazyLock<Index> = LazyLock::new(|| {
    Index::new(&[
        graphql::ENDPOINTS,
        forges::GITHUB_AND_GITEA,
        forges::GITLAB,
        git::TRANSPORT,
        forges::RENDERING,
        packages::DOWNLOADS,
        packages::REGISTRY_CALLS,
    ])
});

/// Whether [`classify`] must be given the body, up to [`MAX_BODY`] bytes of it.
pub fn needs_body(head: &Head) -> bool {
    INDEX.hits(head).iter().any(|hit| hit.rule.needs_body())
}

/// Whether this is one of the two requests with which git opens a push, and can be nothing else.
/// Neither changes anything.
pub fn is_push_preamble(head: &Head, body: Body) -> bool {
    let is_probe = || {
        head.methods() == Methods::POST
            && head.path.ends_with("/git-receive-pack")
            && head.has_no_query()
            && head.has_media_type("application/x-git-receive-pack-request")
            && (body.bytes, body.complete) == (b"0000", true)
    };
    let is_advertisement = |hit: &Hit| {
        !head.methods().overlaps(Methods::UNSAFE) && hit.rule.is(git::PUSH_ADVERTISEMENT)
    };
    !head.overrides_path()
        && matches!(&INDEX.hits(head)[..], [hit] if hit.literal && (is_advertisement(hit) || is_probe()))
}

/// Every class that the request is or might be.
pub fn classify(head: &Head, body: Body) -> Verdict {
    let methods = head.methods();
    let mut verdict = Verdict::from(READ);
    let mut exempt = false;
    for hit in INDEX.hits(head) {
        let found = hit.rule.judge(head, body);
        exempt |= found.classes.is_empty() && hit.literal && methods == Methods::POST;
        verdict.merge(found);
    }
    if methods.overlaps(Methods::UNSAFE) {
        if head.overrides_path() {
            verdict.merge(Effect::unreadable(
                ANY_WRITE,
                "write to a path named in a header",
            ));
        }
        if !exempt && verdict.classes.intersection(ANY_WRITE).is_empty() {
            verdict.merge(UNKNOWN_WRITE);
        }
    }
    verdict
}
