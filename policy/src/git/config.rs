//! Reads git's config format.
//!
//! Whether a tool's config may reach the host is decided on what this finds, so it must find just
//! what git would. A library that is more lenient, or less, would leave room for a hidden key. This
//! follows git-config(1) byte by byte, and a test compares it with git on random texts.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Setting {
    /// In lower case, as is `key`.
    pub section: String,
    pub subsection: Option<Vec<u8>>,
    pub key: String,
    /// A key with no `=` has none, and means true.
    pub value: Option<Vec<u8>>,
}

impl Setting {
    pub fn is(&self, section: &str, key: &str) -> bool {
        self.section == section && self.key == key
    }

    pub fn bytes(&self) -> &[u8] {
        self.value.as_deref().unwrap_or_default()
    }

    pub fn path(&self) -> PathBuf {
        OsStr::from_bytes(self.bytes()).into()
    }
}

/// The settings up to the first mistake, if there is one.
#[derive(Debug, Default)]
pub struct Config {
    pub settings: Vec<Setting>,
    pub is_valid: bool,
}

struct Text<'a> {
    rest: &'a [u8],
    has_ended: bool,
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

fn is_in_key(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

impl Text<'_> {
    /// CRLF counts as a newline, and so does the end.
    fn next(&mut self) -> u8 {
        let (byte, rest) = match self.rest {
            [b'\r', b'\n', rest @ ..] => (b'\n', rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => {
                self.has_ended = true;
                (b'\n', self.rest)
            }
        };
        self.rest = rest;
        byte
    }

    fn skip_line(&mut self) {
        while self.next() != b'\n' {}
    }

    /// From after the `[`. The parts of the name are joined by a dot.
    fn header(&mut self) -> Option<Vec<u8>> {
        let mut name = Vec::new();
        let mut byte = loop {
            match self.next() {
                b']' => return (!name.is_empty()).then_some(name),
                byte if is_in_key(byte) || byte == b'.' => name.push(byte.to_ascii_lowercase()),
                byte => break is_space(byte).then_some(byte)?,
            }
        };
        while byte != b'"' {
            (is_space(byte) && byte != b'\n').then_some(())?;
            byte = self.next();
        }
        name.push(b'.');
        loop {
            let byte = match self.next() {
                b'"' => return (self.next() == b']').then_some(name),
                b'\\' => self.next(),
                byte => byte,
            };
            name.push((byte != b'\n').then_some(byte)?);
        }
    }

    /// From after the `=`.
    fn value(&mut self) -> Option<Vec<u8>> {
        let (mut value, mut solid, mut is_quoted) = (Vec::new(), 0, false);
        loop {
            match self.next() {
                b'\n' if is_quoted => return None,
                b'\n' => break,
                b'#' | b';' if !is_quoted => break self.skip_line(),
                byte if is_space(byte) && !is_quoted => {
                    value.extend((!value.is_empty()).then_some(byte));
                    continue;
                }
                b'"' => is_quoted = !is_quoted,
                b'\\' => match self.next() {
                    b'\n' => {}
                    b't' => value.push(b'\t'),
                    b'b' => value.push(8),
                    b'n' => value.push(b'\n'),
                    byte @ (b'\\' | b'"') => value.push(byte),
                    _ => return None,
                },
                byte => value.push(byte),
            }
            solid = value.len();
        }
        value.truncate(solid);
        Some(value)
    }

    fn setting(&mut self, header: &[u8], mut byte: u8) -> Option<Setting> {
        let mut key = String::new();
        while is_in_key(byte) {
            key.push(byte.to_ascii_lowercase().into());
            byte = self.next();
        }
        while matches!(byte, b' ' | b'\t') {
            byte = self.next();
        }
        let value = match byte {
            b'\n' => None,
            b'=' => Some(self.value()?),
            _ => return None,
        };
        let mut parts = header.splitn(2, |byte| *byte == b'.');
        let section = String::from_utf8_lossy(parts.next()?).into_owned();
        Some(Setting {
            section,
            subsection: parts.next().map(Vec::from),
            key,
            value,
        })
    }

    fn read_into(&mut self, settings: &mut Vec<Setting>) -> Option<()> {
        // Each setting has a copy of its header.
        const LONGEST_HEADER: usize = 1024;
        let mut header = Vec::new();
        while !self.has_ended {
            match self.next() {
                b'#' | b';' => self.skip_line(),
                b'[' => header = self.header().filter(|name| name.len() <= LONGEST_HEADER)?,
                byte if byte.is_ascii_alphabetic() => settings.push(self.setting(&header, byte)?),
                byte => is_space(byte).then_some(())?,
            }
        }
        Some(())
    }
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Self {
        let rest = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let mut settings = Vec::new();
        let read = Text {
            rest,
            has_ended: false,
        }
        .read_into(&mut settings);
        // git would end a name at a NUL byte, and so take it for another.
        Self {
            settings,
            is_valid: read.is_some() && !bytes.contains(&0),
        }
    }
}
