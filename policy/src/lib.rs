//! What Pinfold decides, as pure functions over plain data.
//!
//! [`Terms::settle`] merges a mode's [`Profile`], the operator's [`Policy`], a space and a request.
//! [`project`] lays those terms over a host and yields the [`Posture`] that every layer enforces.
//! [`change`] decides on one change to a file under a posture.
#![forbid(unsafe_code)]

pub mod change;
mod denial;
mod effect;
mod file;
pub mod git;
pub mod harness;
pub mod host;
mod limits;
mod mode;
mod names;
pub mod network;
mod pattern;
pub mod posture;
mod preset;
mod projection;
mod redact;
pub mod request;
mod terms;
mod text;

pub use denial::{Denial, Rule};
pub use effect::{ClassSet, Decision, EffectClass};
pub use file::{Floor, Policy, PolicyError, PolicyPath};
pub use limits::{Bytes, Limits, Quotas};
pub use mode::{Mode, Profile, Tier};
pub use names::{UnknownName, suggest_key};
pub use pattern::{MOST_PATTERNS, Pattern};
pub use posture::Posture;
pub use preset::Preset;
pub use projection::{LOADERS, ProjectionError, project};
pub use redact::Redactor;
pub use terms::{Autonomy, Request, Source, SpaceTerms, Terms, TermsError};
pub use text::{OsText, printable};

/// SHA-256, in hexadecimal.
pub fn digest(bytes: &[u8]) -> String {
    hex::encode(<sha2::Sha256 as sha2::Digest>::digest(bytes))
}
