//! The decision on one change to a file, where the broker makes the changes.
//!
//! [`Rules::status`] says what a path is, [`decide`] what happens to an action on it, and
//! [`Rules::may_land`] whether a held copy may reach the host after all.

mod checkouts;
mod decision;
mod git_dir;
mod landing;
mod moves;
pub(crate) mod names;
mod rules;

pub use decision::{Action, Decision, Facts, decide};
pub use landing::Draft;
pub use moves::Assuming;
pub use rules::{Kind, Node, Rules, Status, TEMPORARY};
