//! GraphQL over HTTP: finds every document that a server might run.

use super::body::Body;
use super::fields::{Fields, LIST, words};
use super::head::{Head, Methods};
use super::json::{Field, Json};
use super::quick_actions::{self, Actions};
use super::rule::{Table, by_body};
use super::verdict::{ANY_WRITE, Effect, READ, UNKNOWN_WRITE, Verdict};
use super::{document, mutations};

pub(super) const ENDPOINTS: Table = Table {
    roots: &[],
    rules: &[
        by_body(Methods::ANY, "**/graphql|graphql.json", judge),
        by_body(Methods::ANY, "**/api/glql", judge),
    ],
};

const UNREADABLE: Effect = Effect::unreadable(ANY_WRITE, "unreadable GraphQL request");
const PERSISTED: Effect = Effect::unreadable(ANY_WRITE, "persisted GraphQL operation");
const MAX_DOCUMENTS: usize = 256;

fn judge(head: &Head, body: Body) -> Verdict {
    let Some(fields) = Fields::read(head, body) else {
        return UNREADABLE.into();
    };
    let mut call = Call {
        is_safe: !head.methods().overlaps(Methods::UNSAFE),
        verdict: READ.into(),
        documents: 0,
        has_other_fields: false,
        actions: Vec::new(),
        texts: Vec::new(),
    };
    fields.stated.iter().for_each(|field| call.field(field));
    let (documents, has_other_fields) = (call.documents, call.has_other_fields);
    fields.accidental.iter().for_each(|field| call.field(field));
    call.add_quick_actions();

    // Elsewhere `graphql` may be a name that the client picked, and the other fields the real call.
    let is_usual_path = matches!(head.path, "/graphql" | "/api/graphql");
    if !call.is_safe && documents == 0 {
        call.verdict.merge(UNREADABLE);
    } else if !call.is_safe && has_other_fields && !is_usual_path {
        call.verdict.merge(UNKNOWN_WRITE);
    }
    call.verdict
}

struct Call {
    /// A safe method may be fetching a web page about GraphQL, with parameters of its own.
    is_safe: bool,
    verdict: Verdict,
    documents: usize,
    has_other_fields: bool,
    /// The quick actions that the mutations would carry out, if `texts` held them.
    actions: Vec<Actions>,
    /// Every string passed to the operations; `None` for one that cannot be read.
    texts: Vec<Option<String>>,
}

impl Call {
    fn field(&mut self, (name, value): &Field) {
        let name = name.to_lowercase();
        let word = words(&name).find(|word| *word != LIST && word.parse::<usize>().is_err());
        match (word.unwrap_or(&name), value) {
            (_, Json::Null) | ("operationname", _) => {}
            ("query", Json::Text(source)) => self.document(source),
            ("query", _) => self.verdict.merge(UNREADABLE),
            ("variables", _) => self.variables(value),
            ("extensions", _) if name.contains("persisted") || names_persisted(value) => {
                self.verdict.merge(PERSISTED);
            }
            ("extensions", _) => {}
            ("documentid" | "doc_id" | "queryid" | "query_id", _) => self.verdict.merge(PERSISTED),
            ("id", _) if !self.is_safe => self.verdict.merge(PERSISTED),
            (LIST, Json::List(_)) => self.operations(value),
            // A file upload carries the usual JSON in this part.
            ("operations", Json::Text(text)) => match Json::parse(text.as_bytes()) {
                Some(operations) => self.operations(&operations),
                None => self.verdict.merge(UNREADABLE),
            },
            _ => self.has_other_fields = true,
        }
    }

    fn operations(&mut self, operations: &Json) {
        let batch = match operations {
            Json::List(batch) => batch,
            single => std::slice::from_ref(single),
        };
        for operation in batch {
            let before = self.documents;
            if let Json::Object(fields) = operation {
                // Batches do not nest, which bounds this recursion.
                let nests = |name: &str| words(&name.to_lowercase()).any(|it| it == "operations");
                for field in fields {
                    if nests(&field.0) {
                        self.verdict.merge(UNREADABLE)
                    } else {
                        self.field(field)
                    }
                }
            }
            if self.documents == before {
                self.verdict.merge(UNREADABLE);
            }
        }
    }

    /// The client's choice of operation is not trusted: every one in the document counts.
    fn document(&mut self, source: &str) {
        self.documents += 1;
        if self.is_safe && !(source.contains("mutation") && source.contains('{')) {
            return;
        }
        let parsed = (self.documents <= MAX_DOCUMENTS)
            .then(|| document::parse(source))
            .flatten();
        let Some(parsed) = parsed else {
            return self.verdict.merge(UNREADABLE);
        };
        self.verdict.merge(Effect::read("GraphQL query"));
        for name in &parsed.mutations {
            self.verdict.merge(mutations::effect(name));
            for actions in mutations::quick_actions(name) {
                if !self.actions.contains(&actions) {
                    self.actions.push(actions);
                }
            }
        }
        self.texts.extend(parsed.strings);
    }

    /// Variables may themselves be JSON in a string.
    fn variables(&mut self, value: &Json) {
        let encoded = value
            .text()
            .filter(|text| text.trim_start().starts_with(['{', '/']));
        match encoded.map(|text| Json::parse(text.as_bytes())) {
            Some(None) => self.texts.push(None),
            decoded => decoded
                .flatten()
                .as_ref()
                .unwrap_or(value)
                .each_text(&mut |text| {
                    self.texts
                        .extend(text.contains('/').then(|| Some(text.to_owned())));
                }),
        }
    }

    fn add_quick_actions(&mut self) {
        for actions in &self.actions {
            for text in &self.texts {
                match text {
                    Some(text) => quick_actions::scan(text, actions, &mut self.verdict),
                    None => quick_actions::assume_all(actions, &mut self.verdict),
                }
            }
        }
    }
}

fn names_persisted(extensions: &Json) -> bool {
    let has_key = |it: &Json| match it {
        Json::Object(fields) => fields
            .iter()
            .any(|(it, _)| it.to_lowercase().contains("persisted")),
        _ => false,
    };
    let decoded = extensions
        .text()
        .and_then(|text| Json::parse(text.as_bytes()));
    has_key(decoded.as_ref().unwrap_or(extensions))
}
