//! Plans and orchestrations, and the waves of work that they compile to.

use std::collections::HashMap;
use std::num::NonZeroU64;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{FieldError, filled};
use crate::UnknownName;

pub const MOST_NODES: usize = 1000;
const MOST_DEPENDENCIES: usize = 10_000;

/// The key of the step that ends an orchestration's work list.
const SYNTHESIS: &str = "synthesis";

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub goal: String,
    pub nodes: Vec<Node>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Node {
    /// A short name, unique in the graph.
    pub key: String,
    pub title: String,
    #[serde(default)]
    pub description: String,
    /// The keys of what must be done first.
    #[serde(default, rename = "dependsOn")]
    pub depends_on: Vec<String>,
    /// In an orchestration, the key of the role that does it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Orchestration {
    pub goal: String,
    pub roles: Vec<Role>,
    pub sub_tickets: Vec<Node>,
    /// How the tickets' results are brought together at the end.
    pub synthesis: String,
    pub budget: Budget,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Role {
    pub key: String,
    #[serde(default)]
    pub description: String,
}

/// At least one limit. The harness enforces it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Budget {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_agents: Option<NonZeroU64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<NonZeroU64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_minutes: Option<NonZeroU64>,
}

/// The steps of a wave depend only on earlier waves, and keep the order they were given in.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkList {
    pub goal: String,
    pub waves: Vec<Vec<Node>>,
}

impl Plan {
    pub fn compile(&self) -> Result<WorkList, FieldError> {
        filled("goal", &self.goal)?;
        Ok(WorkList {
            goal: self.goal.clone(),
            waves: waves("nodes", &self.nodes)?,
        })
    }
}

impl Orchestration {
    pub fn compile(&self) -> Result<WorkList, FieldError> {
        filled("goal", &self.goal)?;
        filled("synthesis", &self.synthesis)?;
        if self.budget == Budget::default() {
            return Err(FieldError::new(
                "budget",
                "set max_agents, max_tokens or max_minutes",
            ));
        }
        let roles = index("roles", self.roles.iter().map(|role| &role.key))?;
        let mut waves = waves("sub_tickets", &self.sub_tickets)?;
        for (at, ticket) in self.sub_tickets.iter().enumerate() {
            let role = ticket.role.as_deref().unwrap_or_default();
            if !roles.contains_key(role) {
                let known = self.roles.iter().map(|role| &*role.key);
                return Err(FieldError::new(
                    format_args!("sub_tickets[{at}].role"),
                    UnknownName::new("role", role, known),
                ));
            }
            if ticket.key == SYNTHESIS {
                return Err(FieldError::new(
                    format_args!("sub_tickets[{at}].key"),
                    "this key is kept for the last step",
                ));
            }
        }
        waves.push(vec![Node {
            key: SYNTHESIS.into(),
            title: "Bring the results together".into(),
            description: self.synthesis.clone(),
            depends_on: self
                .sub_tickets
                .iter()
                .map(|ticket| ticket.key.clone())
                .collect(),
            role: None,
        }]);
        Ok(WorkList {
            goal: self.goal.clone(),
            waves,
        })
    }
}

/// Each key's position. There must be some, and no two alike.
fn index<'a>(
    field: &str,
    keys: impl ExactSizeIterator<Item = &'a String>,
) -> Result<HashMap<&'a str, usize>, FieldError> {
    if !(1..=MOST_NODES).contains(&keys.len()) {
        return Err(FieldError::new(
            field,
            format_args!("must hold from 1 to {MOST_NODES} entries"),
        ));
    }
    let mut positions = HashMap::new();
    for (at, key) in keys.enumerate() {
        filled(format_args!("{field}[{at}].key"), key)?;
        if positions.insert(key.as_str(), at).is_some() {
            return Err(FieldError::new(
                format_args!("{field}[{at}].key"),
                format_args!("{key:?} is repeated"),
            ));
        }
    }
    Ok(positions)
}

fn waves(field: &str, nodes: &[Node]) -> Result<Vec<Vec<Node>>, FieldError> {
    let positions = index(field, nodes.iter().map(|node| &node.key))?;
    if nodes
        .iter()
        .map(|node| node.depends_on.len())
        .sum::<usize>()
        > MOST_DEPENDENCIES
    {
        let most = format_args!("may have at most {MOST_DEPENDENCIES} entries of dependsOn in all");
        return Err(FieldError::new(field, most));
    }
    let mut followers = vec![Vec::new(); nodes.len()];
    for (at, node) in nodes.iter().enumerate() {
        filled(format_args!("{field}[{at}].title"), &node.title)?;
        for key in &node.depends_on {
            let unknown = || {
                FieldError::new(
                    format_args!("{field}[{at}].dependsOn"),
                    UnknownName::new("key", key, nodes.iter().map(|node| &*node.key)),
                )
            };
            followers[*positions.get(key.as_str()).ok_or_else(unknown)?].push(at);
        }
    }
    let mut unmet: Vec<usize> = nodes.iter().map(|node| node.depends_on.len()).collect();
    let mut wave: Vec<usize> = (0..nodes.len()).filter(|at| unmet[*at] == 0).collect();
    let mut waves = Vec::new();
    while !wave.is_empty() {
        waves.push(wave.iter().map(|at| nodes[*at].clone()).collect());
        let met = |follower: &usize| {
            unmet[*follower] -= 1;
            unmet[*follower] == 0
        };
        wave = wave
            .iter()
            .flat_map(|at| &followers[*at])
            .copied()
            .filter(met)
            .collect();
        wave.sort_unstable();
    }

    // Whatever is left waits on something else that is left, so following that comes full circle.
    let Some(mut at) = unmet.iter().position(|count| *count > 0) else {
        return Ok(waves);
    };
    let mut path = Vec::new();
    while !path.contains(&at) {
        path.push(at);
        at = nodes[at]
            .depends_on
            .iter()
            .map(|key| positions[key.as_str()])
            .find(|other| unmet[*other] > 0)
            .unwrap_or(at);
    }
    let cycle = path.iter().skip_while(|step| **step != at).chain([&at]);
    let keys: Vec<&str> = cycle.map(|step| &*nodes[*step].key).collect();
    Err(FieldError::new(
        format_args!("{field}[{at}].dependsOn"),
        format_args!("there is a cycle: {}", keys.join(" -> ")),
    ))
}
