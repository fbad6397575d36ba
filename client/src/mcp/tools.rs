//! The file tools and `fetch`. They run in the cell as a tool like any other, and start no process.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use grep_matcher::Matcher;
use grep_regex::RegexMatcherBuilder;
use grep_searcher::{BinaryDetection, SearcherBuilder, sinks};
use ignore::overrides::OverrideBuilder;
use ignore::{WalkBuilder, WalkState};
use parking_lot::Mutex;
use pinfold_policy::harness::{
    self, Builtin, EditFile, Fetch, ListFiles, ReadFile, Search, WriteFile,
};
use pinfold_policy::request::escape_loose;
use serde::de::DeserializeOwned;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::agent::MOST_OUTPUT;
use crate::output;

const MOST_LINES: usize = 2000;
const LONGEST_MATCH: usize = 300;
const LARGEST_EDITED: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Args {
    tool: Builtin,
    /// For the trail. The arguments come as JSON on standard input
    subject: String,
}

fn arguments<T: DeserializeOwned>() -> Result<T> {
    Ok(harness::arguments(
        &mut serde_json::Deserializer::from_str(&io::read_to_string(io::stdin())?),
    )?)
}

impl Args {
    pub fn execute(self) -> u8 {
        let text = match self.tool {
            Builtin::ReadFile => arguments().and_then(read_file),
            Builtin::ListFiles => arguments().and_then(list_files),
            Builtin::Search => arguments().and_then(search),
            Builtin::Fetch => arguments().and_then(fetch),
            Builtin::WriteFile => arguments().and_then(write_file),
            Builtin::EditFile => arguments().and_then(edit_file),
            other => Err(anyhow::anyhow!("{other} does not run here")),
        };
        let written = text
            .and_then(|text| output::write(text.as_bytes()))
            .inspect_err(|error| eprintln!("{} {}: {error:#}", self.tool, self.subject));
        u8::from(written.is_err())
    }
}

/// A FIFO or a device would keep the tool waiting.
fn open_text(path: &str) -> Result<File> {
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    Ok(File::open(path)?)
}

fn read_file(
    ReadFile {
        path,
        offset,
        limit,
    }: ReadFile,
) -> Result<String> {
    let (mut file, first, mut text) = (
        BufReader::new(open_text(&path)?),
        offset.unwrap_or(1).max(1),
        Vec::new(),
    );
    ensure!(!file.fill_buf()?.contains(&0), "it is a binary file");
    for line in 1..first {
        ensure!(
            file.skip_until(b'\n')? > 0,
            "offset: the file has only {} lines",
            line - 1
        );
    }
    let mut file = file.take(MOST_OUTPUT as u64 - 100);
    let mut count = 0;
    while count < limit.unwrap_or(MOST_LINES) && file.read_until(b'\n', &mut text)? > 0 {
        count += 1;
    }
    let mut text = String::from_utf8_lossy(&text).into_owned();
    if !file.get_mut().fill_buf()?.is_empty() {
        let is_cut = !text.ends_with('\n');
        text += &format!(
            "{}[there is more; go on with offset {}]\n",
            if is_cut { "\n" } else { "" },
            first + count - usize::from(is_cut && count > 1)
        );
    }
    Ok(text)
}

/// A model writes `./src` where a glob has `/src`.
fn anchored(glob: &str) -> String {
    let (negation, pattern) = glob.split_at(usize::from(glob.starts_with('!')));
    format!(
        "{negation}{}",
        pattern
            .strip_prefix('.')
            .filter(|rest| rest.starts_with('/'))
            .unwrap_or(pattern)
    )
}

/// The part of a line around `at`, with a mark where it is cut.
fn excerpt(line: &str, at: usize) -> String {
    let start = if line.len() > LONGEST_MATCH {
        at.saturating_sub(LONGEST_MATCH / 3)
    } else {
        0
    };
    let [start, end] = [start, start + LONGEST_MATCH].map(|at| line.floor_char_boundary(at));
    let mark = |is_cut| if is_cut { "[…]" } else { "" };
    format!(
        "{}{}{}",
        mark(start > 0),
        &line[start..end],
        mark(end < line.len())
    )
}

/// Calls a visitor of each thread's own on each file, until enough lines have been found.
fn walk<V: FnMut(&Path) -> Vec<String> + Send>(
    root: Option<String>,
    glob: Option<String>,
    visitor: impl Fn() -> V,
) -> Result<String> {
    let root = root.unwrap_or_else(|| ".".into());
    fs::metadata(&root)?;
    let mut globs = OverrideBuilder::new(&root);
    glob.map(|glob| globs.add(&anchored(&glob)).map(drop))
        .transpose()
        .context("glob")?;
    let (globs, found) = (globs.build()?, Mutex::new((Vec::new(), 0)));
    WalkBuilder::new(&root)
        .hidden(false)
        .filter_entry(move |entry| {
            let is_folder = entry.file_type().is_some_and(|kind| kind.is_dir());
            entry.file_name() != ".git" && !globs.matched(entry.path(), is_folder).is_ignore()
        })
        .build_parallel()
        .run(|| {
            let (mut visit, found) = (visitor(), &found);
            Box::new(move |entry| {
                let is_wanted =
                    |entry: &ignore::DirEntry| entry.file_type().is_some_and(|kind| !kind.is_dir());
                let Some(entry) = entry.ok().filter(is_wanted) else {
                    return WalkState::Continue;
                };
                let lines = visit(entry.path().strip_prefix(".").unwrap_or(entry.path()));
                let (files, count) = &mut *found.lock();
                *count += lines.len();
                files.extend((!lines.is_empty()).then_some(lines));
                if *count > MOST_LINES {
                    WalkState::Quit
                } else {
                    WalkState::Continue
                }
            })
        });
    let (mut files, count) = found.into_inner();
    files.sort();
    let text: String = files
        .iter()
        .flatten()
        .take(MOST_LINES)
        .flat_map(|line| [line, "\n"])
        .collect();
    Ok(match count {
        0 => "Nothing was found.\n".into(),
        1..=MOST_LINES => text,
        _ => format!(
            "[there are more than the {MOST_LINES} shown; narrow the path or the pattern]\n{text}"
        ),
    })
}

fn list_files(ListFiles { path, glob }: ListFiles) -> Result<String> {
    walk(path, glob, || {
        |file: &Path| vec![file.display().to_string()]
    })
}

fn search(
    Search {
        pattern,
        path,
        glob,
        ignore_case,
    }: Search,
) -> Result<String> {
    let matcher = RegexMatcherBuilder::new()
        .case_insensitive(ignore_case)
        .multi_line(true)
        .crlf(true)
        .line_terminator(Some(b'\n'))
        .build(&pattern)
        .context("pattern")?;
    walk(path, glob, || {
        let (matcher, mut searcher) = (
            matcher.clone(),
            SearcherBuilder::new()
                .binary_detection(BinaryDetection::quit(0))
                .build(),
        );
        move |file: &Path| {
            let mut lines = Vec::new();
            let keep = sinks::Lossy(|number, line: &str| {
                let at = matcher
                    .find(line.as_bytes())
                    .ok()
                    .flatten()
                    .map_or(0, |it| it.start());
                lines.push(format!(
                    "{}:{number}:{}",
                    file.display(),
                    excerpt(line.trim_end(), at)
                ));
                Ok(lines.len() <= MOST_LINES)
            });
            if file.is_file() {
                _ = searcher.search_path(&matcher, file, keep);
            }
            lines
        }
    })
}

fn fetch(Fetch { url }: Fetch) -> Result<String> {
    pinfold_supervisor::use_built_in_name_services();
    let roots = if url.starts_with("http") {
        rustls_native_certs::load_native_certs().certs
    } else {
        bail!("url: must begin with http:// or https://")
    };
    let roots = RootCerts::from(
        roots
            .iter()
            .map(|root| Certificate::from_der(root).to_owned()),
    );
    let tls = TlsConfig::builder()
        .root_certs(roots)
        .unversioned_rustls_crypto_provider(pinfold_supervisor::tls_provider())
        .build();
    let agent = ureq::Agent::config_builder()
        .tls_config(tls)
        .http_status_as_error(false)
        .user_agent("pinfold")
        .build()
        .new_agent();
    let url = String::from_utf8(escape_loose(url.replace(' ', "%20").as_bytes()))?;
    let (mut response, mut body) = (agent.get(&url).call()?, Vec::new());
    response
        .body_mut()
        .as_reader()
        .take(MOST_OUTPUT as u64 + 1)
        .read_to_end(&mut body)?;
    let text = String::from_utf8_lossy(&body).into_owned();
    ensure!(
        response.status().is_success(),
        "{}\n{text}",
        response.status()
    );
    Ok(text)
}

/// Whole or not at all, where the folder allows that, so that a full disk cannot cut a file short.
fn save(path: &str, content: &str) -> Result<()> {
    let Ok(real) = fs::canonicalize(path) else {
        return Ok(fs::write(path, content)?);
    };
    ensure!(real.is_file(), "it is not a regular file");
    let permissions = File::options()
        .write(true)
        .open(&real)?
        .metadata()?
        .permissions();
    let mut draft = tempfile::NamedTempFile::new_in(real.parent().unwrap_or(&real))?;
    io::Write::write_all(&mut draft, content.as_bytes())
        .and_then(|()| draft.as_file().set_permissions(permissions))?;
    Ok(draft
        .persist(real)
        .map(drop)
        .map_err(|failed| failed.error)?)
}

fn write_file(WriteFile { path, content }: WriteFile) -> Result<String> {
    Path::new(&path)
        .parent()
        .map(fs::create_dir_all)
        .transpose()?;
    save(&path, &content).map(|()| format!("Wrote {} bytes to {path}.\n", content.len()))
}

fn edit_file(
    EditFile {
        path,
        mut old_string,
        mut new_string,
        replace_all,
    }: EditFile,
) -> Result<String> {
    ensure!(!old_string.is_empty(), "old_string: must not be empty");
    let file = open_text(&path)?;
    ensure!(
        file.metadata()?.len() <= LARGEST_EDITED,
        "it is larger than 64 MiB"
    );
    let text = io::read_to_string(file)?;
    // A model writes plain newlines, whatever the file has.
    if text.contains("\r\n")
        && !old_string.contains('\r')
        && !new_string.contains('\r')
        && (!old_string.contains('\n') || !text.contains(&old_string))
    {
        (old_string, new_string) = (
            old_string.replace('\n', "\r\n"),
            new_string.replace('\n', "\r\n"),
        );
    }
    let count = text.matches(&old_string).count();
    ensure!(count > 0, "old_string: it is not in the file");
    ensure!(
        count == 1 || replace_all,
        "old_string: it occurs {count} times; give more of the text around it, or set replace_all"
    );
    save(&path, &text.replace(&old_string, &new_string))
        .map(|()| format!("Replaced {count} in {path}.\n"))
}
