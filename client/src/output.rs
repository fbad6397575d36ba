//! Printing. Whatever a tool or another user chose is escaped before it reaches a terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use pinfold_policy::{Denial, printable};
use serde::Serialize;

/// Whoever read the output has stopped, as `head` does.
#[derive(Debug)]
pub struct Closed;

impl Display for Closed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the output was closed")
    }
}

pub fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout
        .write_all(bytes)
        .and_then(|()| stdout.flush())
        .map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe => anyhow::Error::msg(Closed),
            _ => anyhow::Error::new(error).context("cannot write the output"),
        })
}

pub fn line(text: impl Display) -> Result<()> {
    write((printable(&text.to_string()) + "\n").as_bytes())
}

/// Escapes JSON further, for a terminal. It stays the same JSON.
pub fn json_text(json: &str) -> Result<()> {
    if !io::stdout().is_terminal() {
        return write(json.as_bytes());
    }
    let escape = |c: char| {
        if c.is_ascii() && c != '\x7f'
            || printable(c.encode_utf8(&mut [0; 4])).len() == c.len_utf8()
        {
            c.to_string()
        } else {
            format!("\\u{:04x}", c as u32)
        }
    };
    write(json.chars().map(escape).collect::<String>().as_bytes())
}

pub fn json(value: &impl Serialize) -> Result<()> {
    json_text(&(serde_json::to_string_pretty(value)? + "\n"))
}

/// Pinfold's own voice, on standard error.
pub fn remark(text: impl Display) {
    _ = io::stderr().write_all(format!("pinfold: {}\n", printable(&text.to_string())).as_bytes());
}

/// Aligns all columns but the last.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let rows: Vec<[String; N]> = rows
        .into_iter()
        .map(|row| row.map(|cell| printable(&cell)))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    let pad = |(cell, width): (&String, usize)| {
        format!("{cell}{}", " ".repeat(width + 2 - cell.chars().count()))
    };
    let text = |row: &[String; N]| {
        row[..N - 1].iter().zip(widths).map(pad).collect::<String>() + &row[N - 1]
    };
    write(
        rows.iter()
            .map(|row| text(row).trim_end().to_owned() + "\n")
            .collect::<String>()
            .as_bytes(),
    )
}

/// What was denied, why and what to do. Denials with the same hint share it.
pub fn explain(denials: &[Denial], run: &str) -> String {
    const MOST_FOR_A_HINT: usize = 5;
    let (mut text, mut hints) = (String::new(), Vec::new());
    for hint in denials.iter().map(|denial| &denial.hint) {
        if hints.contains(&hint) {
            continue;
        }
        hints.push(hint);
        let mut alike = denials.iter().filter(|denial| denial.hint == *hint);
        for denial @ Denial { target, count, .. } in alike.by_ref().take(MOST_FOR_A_HINT) {
            let times = if *count > 1 {
                format!(" ({count} times)")
            } else {
                String::new()
            };
            text += &format!(
                "pinfold: {} {}{times}\n",
                denial.headline(),
                printable(target)
            );
        }
        if let more @ 1.. = alike.count() {
            text += &format!("pinfold: and {more} more; see `pinfold audit show {run}`\n");
        }
        text += &format!("  {}\n", printable(hint));
    }
    text
}

/// A line on a terminal that says how far a long command is, and is gone afterwards.
pub struct Progress {
    label: &'static str,
    is_shown: bool,
}

impl Progress {
    pub fn new(label: &'static str) -> Self {
        Self {
            label,
            is_shown: false,
        }
    }

    pub fn show(&mut self, done: i64, total: i64) {
        if done < total && io::stderr().is_terminal() {
            self.is_shown = true;
            _ = write!(
                io::stderr(),
                "\r{} {done} of {total} events ({}%)",
                self.label,
                100 * done / total
            );
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_shown {
            _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
