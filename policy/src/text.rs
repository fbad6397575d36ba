//! Arguments and paths, which are bytes, on their way through JSON and to terminals.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::ops::Deref;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{self, Deserialize, Deserializer};
use serde::ser::{Serialize, SerializeMap, Serializer};

/// Bytes that are usually text. In JSON: a string if they are UTF-8, else `{"base64": "..."}`.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OsText(pub OsString);

impl OsText {
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// Whether `path` is this one or lies beneath it. Both must be tidy: no `.` and no spare slash.
    pub fn holds(&self, path: &Path) -> bool {
        let rest = path.as_os_str().as_bytes().strip_prefix(self.as_bytes());
        rest.is_some_and(|rest| matches!(rest.first(), None | Some(b'/')) || self.0 == "/")
    }

    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Self {
        Self(OsString::from_vec(bytes.into()))
    }
}

impl Deref for OsText {
    type Target = Path;

    fn deref(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl AsRef<Path> for OsText {
    fn as_ref(&self) -> &Path {
        self
    }
}

macro_rules! os_text_from {
    ($($source:ty),+) => {$(
        impl From<$source> for OsText {
            fn from(source: $source) -> Self {
                Self(source.into())
            }
        }
    )+};
}
os_text_from!(&str, String, &OsStr, OsString, &Path, PathBuf, &PathBuf);

/// Safe to print: control characters are escaped.
impl fmt::Display for OsText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&printable(&self.0.to_string_lossy()))
    }
}

impl Serialize for OsText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Some(text) = self.0.to_str() {
            return serializer.serialize_str(text);
        }
        let mut map = serializer.serialize_map(Some(1))?;
        map.serialize_entry("base64", &BASE64_STANDARD.encode(self.as_bytes()))?;
        map.end()
    }
}

impl<'de> Deserialize<'de> for OsText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Visitor)
    }
}

struct Visitor;

impl<'de> de::Visitor<'de> for Visitor {
    type Value = OsText;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a string or {"base64": "..."}"#)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<OsText, E> {
        Ok(text.into())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<OsText, A::Error> {
        match map.next_entry::<String, String>()? {
            Some((key, data)) if key == "base64" => BASE64_STANDARD
                .decode(data)
                .map(OsText::from_bytes)
                .map_err(de::Error::custom),
            _ => Err(de::Error::invalid_value(de::Unexpected::Map, &self)),
        }
    }
}

/// Escapes what could drive a terminal or reorder a line.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}
