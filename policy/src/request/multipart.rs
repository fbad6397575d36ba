//! `multipart/form-data`, in the one spelling that clients write and all servers read alike.

use memchr::memmem;

use super::fields::is_utf8;
use super::json::{Field, Json};

/// `None` for any other spelling.
pub(super) fn parse(content_type: &str, body: &[u8]) -> Option<Vec<Field>> {
    let delimiter = format!("--{}", boundary(content_type)?);
    let finder = memmem::Finder::new(&delimiter);
    let mut rest = body.strip_prefix(delimiter.as_bytes())?;
    let mut fields = Vec::new();
    while !matches!(rest, b"--" | b"--\r\n") {
        let end = finder.find(rest)?;
        fields.push(part(
            rest[..end].strip_prefix(b"\r\n")?.strip_suffix(b"\r\n")?,
        )?);
        rest = &rest[end + delimiter.len()..];
    }
    Some(fields)
}

fn boundary(content_type: &str) -> Option<&str> {
    let (_, parameter) = content_type.split_once(';')?;
    let boundary = parameter.trim().strip_prefix("boundary=")?;
    let boundary = unquote(boundary).unwrap_or(boundary);
    is_plain(boundary, "-_.+'").then_some(boundary)
}

fn part(part: &[u8]) -> Option<Field> {
    let (headers, content) = part.split_at(memmem::find(part, b"\r\n\r\n")?);
    let mut name = None;
    for line in str::from_utf8(headers).ok()?.split("\r\n") {
        let (header, value) = line.split_once(':')?;
        match header.to_ascii_lowercase().as_str() {
            "content-disposition" if name.is_none() => name = Some(field_name(value)?),
            "content-type" if is_plain(value, " /+-.;=") && is_utf8(value) => {}
            _ => return None,
        }
    }
    Some((
        name?.to_owned(),
        Json::Text(String::from_utf8_lossy(&content[4..]).into_owned()),
    ))
}

fn field_name(disposition: &str) -> Option<&str> {
    let rest = disposition.trim().strip_prefix("form-data; name=")?;
    let (name, file) = rest.split_once("; filename=").unwrap_or((rest, "\"\""));
    let plain_file = !unquote(file)?.contains(['"', ';', '\\', '\r', '\n']);
    unquote(name).filter(|name| plain_file && is_plain(name, "-_.[]"))
}

fn unquote(text: &str) -> Option<&str> {
    text.strip_prefix('"')?.strip_suffix('"')
}

fn is_plain(text: &str, punctuation: &str) -> bool {
    !text.is_empty()
        && text
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || punctuation.contains(it))
}
