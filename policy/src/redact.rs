//! Takes secrets out of arguments before they are stored.
//!
//! It reads words, not a shell's grammar, so it works alike on an argument and on a whole script.

const MARK: &str = "[redacted]";

/// Shorter values would match ordinary text.
const SHORTEST_SECRET: usize = 6;
/// Bounds the work for each argument.
const MOST_SECRETS: usize = 256;

/// A name that holds one of these is taken to name a secret.
const SECRET_WORDS: [&str; 9] = [
    "token",
    "secret",
    "passw",
    "passphrase",
    "credential",
    "apikey",
    "cookie",
    "authorization",
    "signature",
];
/// These count only as a whole part of a name, as in `API_KEY` but not `KEYBOARD`.
const SECRET_PARTS: [&str; 6] = ["key", "pass", "auth", "pat", "dsn", "jwt"];

/// Prefixes of well-known tokens.
#[rustfmt::skip]
const TOKENS: &[&str] = &[
    "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "gldt-", "sk-", "sk_live_", "sk_test_", "rk_live_",
    "xoxb-", "xoxp-", "xoxa-", "xapp-", "AKIA", "ASIA", "AIza", "ya29.", "npm_", "pypi-", "hf_", "dop_v1_", "hvs.", "eyJ",
];

#[derive(Debug, Clone, Default)]
pub struct Redactor {
    /// The values of secret-looking variables, longest first.
    values: Vec<String>,
}

fn names_secret(name: &str) -> bool {
    let holds = |word: &str| {
        name.as_bytes()
            .windows(word.len())
            .any(|window| window.eq_ignore_ascii_case(word.as_bytes()))
    };
    let mut parts = name.split(['_', '-', '.']);
    SECRET_WORDS.iter().any(|word| holds(word))
        || parts.any(|part| {
            SECRET_PARTS
                .iter()
                .any(|word| part.eq_ignore_ascii_case(word))
        })
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.')
}

fn ends_value(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\'' | '"')
}

/// The length of the value at the start of `text`, with its quotes.
fn value_length(text: &str) -> usize {
    if let Some(inner) = text.strip_prefix("\\\"") {
        return inner.find("\\\"").map_or(text.len(), |end| end + 4);
    }
    match text.chars().next() {
        Some(quote @ ('\'' | '"')) => text[1..].find(quote).map_or(text.len(), |end| end + 2),
        _ => text.find(ends_value).unwrap_or(text.len()),
    }
}

/// Whether the argument after this one is a secret.
fn introduces_secret(word: &str) -> bool {
    (word.starts_with('-') && word.chars().all(is_word) && names_secret(word)) || word == "Bearer"
}

/// Whether the argument after this one is a login, if it has a colon. Short options can be clustered.
fn introduces_login(word: &str) -> bool {
    let is_short =
        |letters: &str| letters.ends_with('u') && letters.chars().all(char::is_alphanumeric);
    matches!(word, "--user" | "--proxy-user") || word.strip_prefix('-').is_some_and(is_short)
}

/// Whether this, after `set`, is the name of a secret setting, whose value comes next.
fn is_secret_setting(name: &str) -> bool {
    names_secret(name) && !name.contains('=')
}

/// What follows the spaces, equals signs and continued lines at the start of `text`.
fn after_gap(mut text: &str) -> &str {
    while let Some(rest) = text
        .strip_prefix([' ', '\t', '='])
        .or(text.strip_prefix("\\\n"))
    {
        text = rest;
    }
    text
}

/// The value at the start of `text`, if it is short. Looking further would read the same text again
/// for each word.
fn short_value(text: &str) -> &str {
    let start = &text[..text.floor_char_boundary(256)];
    &start[..value_length(start)]
}

impl Redactor {
    /// Whether a variable of this name is taken to hold a secret.
    pub fn is_secret_variable(name: &str) -> bool {
        let is_place =
            name == "SSH_AUTH_SOCK" || name.ends_with("_FILE") || name.ends_with("_PATH");
        names_secret(name) && !is_place
    }

    /// Remembers a variable's value, if its name looks like a secret's.
    pub fn learn(&mut self, name: &str, value: &str) {
        if value.len() >= SHORTEST_SECRET
            && Self::is_secret_variable(name)
            && !self.values.iter().any(|known| known == value)
        {
            if self.values.len() == MOST_SECRETS {
                self.values.pop();
            }
            let at = self
                .values
                .partition_point(|known| known.len() > value.len());
            self.values.insert(at, value.to_owned());
        }
    }

    pub fn arguments<S: AsRef<str>>(&self, argv: impl IntoIterator<Item = S>) -> Vec<String> {
        let (mut previous, mut follows_set) = (String::new(), false);
        let redact = |argument: S| {
            let argument = argument.as_ref();
            let hidden = (introduces_login(&previous) && argument.contains(':'))
                || (introduces_secret(&previous) && !argument.starts_with('-'))
                || (follows_set && is_secret_setting(&previous));
            follows_set = previous == "set";
            argument.clone_into(&mut previous);
            if hidden {
                MARK.to_owned()
            } else {
                self.text(argument)
            }
        };
        argv.into_iter().map(redact).collect()
    }

    pub fn text(&self, text: &str) -> String {
        Self::words(&self.without_values(text), true)
    }

    fn words(text: &str, with_urls: bool) -> String {
        let (mut out, mut rest) = (String::with_capacity(text.len()), text);
        while let Some(start) = rest.find(is_word) {
            out.push_str(&rest[..start]);
            let (word, after) = rest[start..].split_at(
                rest[start..]
                    .find(|c| !is_word(c))
                    .unwrap_or(rest.len() - start),
            );
            rest = Self::word(word, after, with_urls, &mut out);
        }
        out + rest
    }

    /// Every value is looked for in the original, so one cannot match within another's mark.
    fn without_values(&self, text: &str) -> String {
        let mut is_secret = vec![false; text.len()];
        for (at, value) in self
            .values
            .iter()
            .flat_map(|value| text.match_indices(value))
        {
            is_secret[at..at + value.len()].fill(true);
        }
        let mut at = 0;
        let piece = |alike: &[bool]| {
            at += alike.len();
            if alike[0] {
                MARK
            } else {
                &text[at - alike.len()..at]
            }
        };
        is_secret.chunk_by(bool::eq).map(piece).collect()
    }

    /// Writes one word, and what it makes secret after it. Returns the text still to be read.
    fn word<'a>(word: &str, after: &'a str, with_urls: bool, out: &mut String) -> &'a str {
        let is_token = word.len() >= 16
            && !word.starts_with("npm_config_")
            && TOKENS.iter().any(|prefix| word.starts_with(prefix));
        out.push_str(if is_token { MARK } else { word });
        let mut hide = |gap: usize, length: usize| {
            out.push_str(&after[..gap]);
            out.push_str(if length > 0 { MARK } else { "" });
            &after[gap + length..]
        };
        if let Some(url) = after.strip_prefix("://").filter(|_| with_urls) {
            let (url, rest) = url.split_at(value_length(url));
            out.push_str("://");
            out.push_str(&Self::url(url));
            return rest;
        }
        if word == "-----BEGIN" {
            return hide(0, after.len());
        }
        // `NAME=value`, `"name": "value"` or `Header: several words`.
        let unquoted = after.trim_start_matches(['"', '\'', '\\', ' ']);
        if unquoted.starts_with(['=', ':']) && names_secret(word) {
            let value = unquoted[1..].trim_start_matches(' ');
            let is_header = after.starts_with(':') && !value.starts_with(['"', '\'', '\\']);
            let length = if is_header {
                value.find(['"', '\'', '\n']).unwrap_or(value.len())
            } else {
                value_length(value)
            };
            return hide(after.len() - value.len(), length);
        }
        // As in `-uname:password`.
        if word.starts_with("-u") && after.starts_with(':') {
            return hide(1, value_length(&after[1..]));
        }
        let mut value = after_gap(after);
        if value.len() == after.len() || value.starts_with('-') {
            return after;
        }
        if word == "set" && is_secret_setting(short_value(value)) {
            value = after_gap(&value[short_value(value).len()..]);
        } else if !(introduces_secret(word)
            || introduces_login(word) && short_value(value).contains(':'))
        {
            return after;
        }
        hide(after.len() - value.len(), value_length(value))
    }

    /// Drops the login and the query of a URL that has lost its scheme, and tokens in its path.
    fn url(url: &str) -> String {
        let (login, url) = match url[..url.find('?').unwrap_or(url.len())].split_once('@') {
            // A password may hold a slash; a scoped package's path holds an @ after one.
            Some((before, _))
                if !before.contains('/') || (before.contains(':') && !before.ends_with('/')) =>
            {
                let host = before.len()
                    + url[before.len()..]
                        .split('/')
                        .next()
                        .and_then(|part| part.rfind('@'))
                        .unwrap_or(0);
                (MARK, &url[host..])
            }
            _ => ("", url),
        };
        let (place, query) = url
            .split_once('?')
            .map_or((url, ""), |(place, _)| (place, "?[redacted]"));
        // Settings can follow an address, as in a connection string or a fragment.
        let (place, settings) =
            place.split_at(place.find([',', ';', '#', '&']).unwrap_or(place.len()));
        let settings = Self::words(settings, false);
        let parts = place.split('/').map(|part| {
            if part.len() >= 16 && TOKENS.iter().any(|prefix| part.starts_with(prefix)) {
                MARK
            } else {
                part
            }
        });
        format!(
            "{login}{}{settings}{query}",
            parts.collect::<Vec<_>>().join("/")
        )
    }
}
