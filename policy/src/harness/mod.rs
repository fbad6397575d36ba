//! What a mode means to a harness: which tools exist, what the model is told, and its verbs.

mod builtin;
pub(crate) mod guidance;
mod review;
mod surface;
mod work;

pub use builtin::*;
pub use review::*;
pub use surface::{Surface, Tool};
pub use work::*;

/// The most that one call of a verb may hold, as JSON.
pub const MAX_ARGUMENTS: usize = 1 << 20;

/// Why a tool's arguments are refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct FieldError {
    pub field: String,
    pub problem: String,
}

impl FieldError {
    fn new(field: impl ToString, problem: impl ToString) -> Self {
        Self {
            field: field.to_string(),
            problem: problem.to_string(),
        }
    }
}

/// Deserializes, and on failure names the field and the nearest key.
pub fn arguments<'de, T: serde::Deserialize<'de>>(
    from: impl serde::Deserializer<'de>,
) -> Result<T, FieldError> {
    serde_path_to_error::deserialize(from).map_err(|error| {
        let path = error.path().to_string();
        let message = crate::suggest_key(&error.inner().to_string());
        let problem = message.split(" at line ").next().unwrap_or_default();
        FieldError::new(if path == "." { "arguments" } else { &path }, problem)
    })
}

fn filled(field: impl ToString, text: &str) -> Result<(), FieldError> {
    if text.trim().is_empty() {
        Err(FieldError::new(field, "must not be empty"))
    } else {
        Ok(())
    }
}
