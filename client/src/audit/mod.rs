//! `pinfold audit`.

mod describe;

use std::io::{IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use pinfold_client::Client;
use pinfold_client::protocol::*;
use pinfold_policy::{Mode, OsText, Rule};
use serde_json::value::RawValue;

use crate::link;
use crate::output::{self, Progress};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  pinfold audit list --class gitPush --since 1d")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the latest runs, denials and changes
    #[command(
        after_help = "Examples:\n  pinfold audit list --space work --since 2h\n  pinfold audit list --kind request --follow"
    )]
    List(ListArgs),
    /// Show one run: its posture, process tree, requests and denials
    #[command(after_help = "Example:\n  pinfold audit show 3fa81c02-17")]
    Show {
        /// A run's id, or the number at its end
        run: String,
        /// Print JSON, with the whole posture
        #[arg(long)]
        json: bool,
    },
    /// Check the hash chain and its signatures. Exits with 1 and names the first bad event
    #[command(after_help = "Example:\n  pinfold audit verify --head \"$(cat saved-head)\"")]
    Verify {
        /// A head that was saved earlier, which the chain must pass through
        #[arg(long, value_name = "NUMBER:HASH")]
        head: Option<String>,
        /// The public key that checkpoints must be signed with [default: the one in the state folder]
        #[arg(long, value_name = "HEX")]
        key: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print every event that you may see, one a line
    #[command(
        after_help = "Example:\n  pinfold audit export --format ocsf --cursor /var/lib/shipper/cursor"
    )]
    Export {
        /// jsonl or ocsf
        #[arg(long, default_value = "jsonl")]
        format: ExportFormat,
        /// Begin after the event with this number
        #[arg(long, value_name = "SEQ", conflicts_with = "cursor")]
        after: Option<i64>,
        /// Resume from the number in this file, and keep it up to date
        #[arg(long, value_name = "FILE")]
        cursor: Option<PathBuf>,
    },
    /// Write a self-contained HTML page of postures, denials and notable runs
    #[command(after_help = "Example:\n  pinfold audit report --since 7d --out week.html")]
    Report {
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// A length of time before now, or a date and time in UTC
        #[arg(long, value_name = "TIME", value_parser = parse_time)]
        since: Option<i64>,
    },
}

#[derive(clap::Args)]
struct ListArgs {
    #[arg(long, value_name = "NAME")]
    space: Option<String>,
    /// A name or a uid
    #[arg(long)]
    user: Option<String>,
    #[arg(long)]
    mode: Option<Mode>,
    /// An effect class, or another rule such as protectedPath
    #[arg(long)]
    class: Option<Rule>,
    /// A kind of event, such as program, request or run.end, which are otherwise left out
    #[arg(long = "kind", value_name = "KIND", value_delimiter = ',')]
    kinds: Vec<EventKind>,
    /// A length of time before now, as in 2h, or a date and time in UTC, as in 2030-01-31T09:00:00
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<i64>,
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<i64>,
    /// How many of the latest matches
    #[arg(long, short = 'n', value_name = "N", default_value_t = 50)]
    limit: usize,
    /// Go on printing events as they come
    #[arg(long, short)]
    follow: bool,
    /// Print one JSON event a line
    #[arg(long)]
    json: bool,
}

/// Milliseconds since 1970.
fn parse_time(text: &str) -> Result<i64, &'static str> {
    let ago = humantime::parse_duration(text).ok().map(|ago| {
        SystemTime::now()
            .checked_sub(ago)
            .unwrap_or(SystemTime::UNIX_EPOCH)
    });
    let time = ago.or_else(|| {
        [text, &format!("{text} 00:00:00")]
            .into_iter()
            .find_map(|text| humantime::parse_rfc3339_weak(text).ok())
    });
    let time = time.ok_or("write a length of time such as 2h, a date such as 2030-01-31, or a time in UTC such as 2030-01-31T09:00:00")?;
    Ok(time
        .duration_since(SystemTime::UNIX_EPOCH)
        .map_or(0, |since| since.as_millis() as i64))
}

impl Args {
    pub fn execute(self) -> Result<u8> {
        link::with_client(None, |client| {
            match self.action {
                Action::List(args) => args.list(client)?,
                Action::Show { run, json: true } => output::json(&client.call(&ShowRun { run })?)?,
                Action::Show { run, json: false } => {
                    describe::run(&client.call(&ShowRun { run })?)?
                }
                Action::Verify { head, key, json } => {
                    return verify(
                        client,
                        Verify {
                            head,
                            key,
                            progress: std::io::stderr().is_terminal(),
                        },
                        json,
                    );
                }
                Action::Export {
                    format,
                    after,
                    cursor,
                } => export(client, format, after.unwrap_or(0), cursor.as_deref())?,
                Action::Report { out, since } => {
                    let page = client.call(&MakeReport { since_ms: since })?;
                    let file = std::fs::File::options()
                        .write(true)
                        .create(true)
                        .truncate(true)
                        .mode(0o600)
                        .open(&out);
                    let written = file.and_then(|mut file| file.write_all(page.html.as_bytes()));
                    written.with_context(|| format!("cannot write {}", OsText::from(&out)))?;
                }
            }
            Ok(0)
        })
    }
}

fn print_lines(events: &[Box<RawValue>]) -> Result<()> {
    output::json_text(
        &events
            .iter()
            .flat_map(|event| [event.get(), "\n"])
            .collect::<String>(),
    )
}

impl ListArgs {
    fn list(self, client: &mut Client) -> Result<()> {
        let Self {
            space,
            user,
            mode,
            class,
            mut kinds,
            since,
            until,
            limit,
            follow,
            json,
        } = self;
        if kinds.is_empty() && class.is_none() {
            kinds = EventKind::ALL
                .iter()
                .copied()
                .filter(|kind| {
                    !matches!(
                        kind,
                        EventKind::Program | EventKind::Request | EventKind::RunEnd
                    )
                })
                .collect();
        }
        let mut query = ListEvents {
            space,
            user,
            mode,
            class,
            kinds,
            since_ms: since,
            until_ms: until,
            after: None,
            limit: Some(limit),
        };
        loop {
            let page = client.call(&query)?;
            if json {
                print_lines(&page.events)
            } else {
                describe::list(&page.events, query.after.is_none())
            }?;
            if !follow {
                return Ok(());
            }
            (query.after, query.limit) = (Some(page.cursor), Some(MAX_PAGE));
            if page.cursor == page.last {
                std::thread::sleep(Duration::from_millis(200));
            }
        }
    }
}

fn verify(client: &mut Client, query: Verify, json: bool) -> Result<u8> {
    let mut progress = Progress::new("Checked");
    let verdict = client.call_with(&query, |incoming| {
        incoming
            .body()
            .map(|Checked { done, total }| progress.show(done, total))
    })?;
    drop(progress);
    match &verdict.fault {
        _ if json => output::json(&verdict)?,
        Some(Fault { event, reason }) => output::line(format_args!(
            "The trail is damaged at event {event}: {reason}."
        ))?,
        None => {
            output::line(format_args!(
                "The trail is intact: {} events, signed up to event {}.",
                verdict.events, verdict.signed
            ))?;
            output::table([["Head".into(), verdict.head], ["Key".into(), verdict.key]])?;
        }
    }
    Ok(u8::from(verdict.fault.is_some()))
}

/// The cursor moves only after its events are out, so a crash repeats events and never loses one.
fn export(
    client: &mut Client,
    format: ExportFormat,
    mut after: i64,
    cursor: Option<&Path>,
) -> Result<()> {
    if let Some(file) = cursor.filter(|file| file.exists()) {
        let number = std::fs::read_to_string(file)
            .map_err(anyhow::Error::from)
            .and_then(|text| Ok(text.trim().parse::<u64>()?.try_into()?));
        after = number.with_context(|| format!("{} does not hold a cursor", OsText::from(file)))?;
    }
    let (mut progress, mut end) = (Progress::new("Exported"), None);
    client.begin(
        &Export {
            format,
            after,
            progress: true,
        },
        &[],
    )?;
    loop {
        let Checked { done, total } = client.receive()?.body()?;
        let end = *end.get_or_insert(total);
        if done < end {
            // The supervisor makes the next page while this one is sent, read and written.
            client.begin(
                &Export {
                    format,
                    after: done,
                    progress: true,
                },
                &[],
            )?;
        }
        let page: Events = client.answer()?;
        print_lines(&page.events)?;
        if let Some(file) = cursor {
            let folder = file.parent().unwrap_or(file);
            let saved = tempfile::NamedTempFile::new_in(folder).and_then(|mut draft| {
                writeln!(draft, "{}", page.cursor)?;
                Ok(draft.persist(file)?)
            });
            saved.with_context(|| format!("cannot save the cursor in {}", OsText::from(file)))?;
        }
        if page.cursor >= end {
            return Ok(());
        }
        if !std::io::stdout().is_terminal() {
            progress.show(page.cursor - after, end - after);
        }
    }
}
