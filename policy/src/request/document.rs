//! The root fields of a GraphQL document's mutations.

use std::collections::{BTreeSet, HashMap};

use apollo_parser::cst::{Definition, Selection, SelectionSet};
use apollo_parser::{Lexer, Parser, TokenKind};

const MAX_DEPTH: usize = 64;
const MAX_TOKENS: usize = 50_000;

pub(super) struct Document {
    /// Real names, not aliases, found through fragments and whatever the directives say.
    pub mutations: BTreeSet<String>,
    /// The string literals of a document with mutations; `None` for one that cannot be read.
    pub strings: Vec<Option<String>>,
}

/// `None` unless all of it is valid, executable and within the limits.
pub(super) fn parse(source: &str) -> Option<Document> {
    // Parsers differ on whether a lone carriage return ends a comment.
    if source
        .split('\r')
        .skip(1)
        .any(|rest| !rest.starts_with('\n'))
    {
        return None;
    }
    let tree = Parser::new(source)
        .recursion_limit(MAX_DEPTH)
        .token_limit(MAX_TOKENS)
        .parse();
    if tree.errors().next().is_some() {
        return None;
    }
    let mut pending = Vec::new();
    let mut fragments: HashMap<String, Vec<SelectionSet>> = HashMap::new();
    for definition in tree.document().definitions() {
        match definition {
            Definition::OperationDefinition(operation) => {
                if operation
                    .operation_type()
                    .is_some_and(|it| it.mutation_token().is_some())
                {
                    pending.push(operation.selection_set()?);
                }
            }
            Definition::FragmentDefinition(fragment) => {
                let name = fragment.fragment_name()?.name()?.text().to_string();
                fragments
                    .entry(name)
                    .or_default()
                    .push(fragment.selection_set()?);
            }
            _ => return None,
        }
    }
    let mut mutations = BTreeSet::new();
    while let Some(set) = pending.pop() {
        for selection in set.selections() {
            match selection {
                Selection::Field(field) => _ = mutations.insert(field.name()?.text().to_string()),
                Selection::InlineFragment(fragment) => pending.push(fragment.selection_set()?),
                // Moving a fragment out visits it once, even in a cycle.
                Selection::FragmentSpread(spread) => {
                    let name = spread.fragment_name()?.name()?.text();
                    pending.append(fragments.get_mut(name.as_str())?);
                }
            }
        }
    }
    mutations.remove("__typename");
    let strings = if mutations.is_empty() {
        Vec::new()
    } else {
        strings(source)
    };
    Some(Document { mutations, strings })
}

fn strings(source: &str) -> Vec<Option<String>> {
    let value = |literal: &str| match literal.strip_prefix(r#"""""#) {
        Some(block) => Some(block.to_owned()),
        None => serde_json::from_str(literal).ok(),
    };
    let literals = Lexer::new(source)
        .flatten()
        .filter(|it| it.kind() == TokenKind::StringValue);
    literals.map(|token| value(token.data())).collect()
}
