//! A review's findings, and the verdict on them.

use std::num::NonZeroU64;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{FieldError, filled};

/// A `p0` blocks from this confidence up.
const SURE: f64 = 0.7;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FindingType {
    Bug,
    Suggestion,
    Recommendation,
    Question,
    Ticket,
}

/// `p0` is the most urgent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Priority {
    P0,
    P1,
    P2,
    P3,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Finding {
    pub node_type: FindingType,
    pub content: String,
    pub priority: Priority,
    #[schemars(range(min = 0, max = 1))]
    pub confidence: f64,
    pub file_path: Option<String>,
    pub line_number: Option<NonZeroU64>,
    pub line_end: Option<NonZeroU64>,
}

impl Finding {
    pub fn check(&self) -> Result<(), FieldError> {
        filled("content", &self.content)?;
        if !(0.0..=1.0).contains(&self.confidence) {
            return Err(FieldError::new("confidence", "must be from 0 to 1"));
        }
        if self
            .line_end
            .is_some_and(|end| self.line_number.is_none_or(|first| end < first))
        {
            return Err(FieldError::new(
                "line_end",
                "needs a line_number that is not after it",
            ));
        }
        Ok(())
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Confirm {
    pub node_id: i64,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Finalize {
    /// Checks beside the findings, such as the tests. They can only tighten the verdict.
    #[serde(default)]
    pub axes: Vec<Axis>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Axis {
    pub name: String,
    pub status: AxisStatus,
    /// An axis counts unless this is false.
    pub gated: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AxisStatus {
    Passed,
    Failed,
    Unavailable,
}

/// From lax to strict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReviewVerdict {
    Ship,
    Hold,
    Block,
}

pub fn verdict<'a>(findings: impl Iterator<Item = &'a Finding>, axes: &[Axis]) -> ReviewVerdict {
    let by_finding = findings.map(|finding| match finding.priority {
        Priority::P0 if finding.confidence >= SURE => ReviewVerdict::Block,
        Priority::P0 | Priority::P1 => ReviewVerdict::Hold,
        _ => ReviewVerdict::Ship,
    });
    let by_axis = axes
        .iter()
        .filter(|axis| axis.gated != Some(false))
        .map(|axis| match axis.status {
            AxisStatus::Failed => ReviewVerdict::Block,
            AxisStatus::Unavailable => ReviewVerdict::Hold,
            AxisStatus::Passed => ReviewVerdict::Ship,
        });
    by_finding
        .chain(by_axis)
        .max()
        .unwrap_or(ReviewVerdict::Ship)
}
