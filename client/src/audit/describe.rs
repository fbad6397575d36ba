//! Events in words.

use std::collections::HashMap;

use anyhow::Result;
use pinfold_client::protocol::RunRecord;
use pinfold_policy::Decision;
use pinfold_policy::posture::Summary;
use pinfold_supervisor::accounts::user_name;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::output;

fn parse(events: &[Box<RawValue>]) -> Result<Vec<Value>> {
    Ok(events
        .iter()
        .map(|event| serde_json::from_str(event.get()))
        .collect::<Result<_, _>>()?)
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

fn user(event: &Value) -> String {
    user_name(
        event["actor"]
            .as_u64()
            .or(event["uid"].as_u64())
            .unwrap_or_default() as u32,
    )
}

fn command(event: &Value) -> String {
    let quote = |word: String| match word.is_empty()
        || word.contains(|c: char| c.is_whitespace() || "'\"$;|&<>()*".contains(c))
    {
        true => format!("'{}'", word.replace('\'', r"'\''")),
        false => word,
    };
    event["argv"]
        .as_array()
        .into_iter()
        .flatten()
        .map(text)
        .map(quote)
        .collect::<Vec<_>>()
        .join(" ")
}

fn summary(event: &Value) -> String {
    let of = |name: &str| text(&event[name]);
    match &*of("kind") {
        "run.start" | "program" => command(event),
        "run.refused" => format!("{}: {}", command(event), of("reason")),
        "run.end" if event["timed_out"] == true => "timed out".into(),
        "run.end" if event["cancelled"] == true => "cancelled".into(),
        "run.end" if !event["error"].is_null() => of("error"),
        "run.end" if !event["signal"].is_null() => format!("ended by signal {}", of("signal")),
        "run.end" => format!("exit {}", of("exit_code")),
        "denial" => format!("{}: {} {}", of("rule"), of("operation"), of("target")),
        "request" => {
            let refs = if event["refs"].get(0).is_some() {
                format!(" ({})", of("refs"))
            } else {
                String::new()
            };
            format!(
                "{} {} {}:{}{}{refs}",
                of("decision"),
                of("method"),
                of("host"),
                of("port"),
                event["path"].as_str().unwrap_or_default()
            )
        }
        "space" => {
            let changed = ["mode", "autonomy"].into_iter().filter(|key| {
                event["before"]
                    .get(key)
                    .is_some_and(|before| *before != event["terms"][key])
            });
            changed.fold(of("action"), |so_far, key| {
                format!(
                    "{so_far} from {} to {}",
                    text(&event["before"][key]),
                    text(&event["terms"][key])
                )
            })
        }
        "policy" if event["file"].is_null() => "the default policy".into(),
        "policy" => format!("{} {}", of("file"), of("digest")),
        "approval" => format!("{} {} {}", of("type"), of("approval"), of("status")),
        "held" => format!("{} {}", of("action"), of("path")),
        "pruned" => format!("{} events, through number {}", of("events"), of("through")),
        _ => format!("{} events: {}", of("events"), of("why")),
    }
}

pub fn list(events: &[Box<RawValue>], with_heading: bool) -> Result<()> {
    let row = |event: &Value| {
        let time = text(&event["time"])
            .chars()
            .take(19)
            .collect::<String>()
            .replace('T', " ");
        let mut detail: String = summary(event);
        if let Some((end, _)) = detail.char_indices().nth(200) {
            detail.replace_range(end.., "...");
        }
        [
            time,
            text(&event["run"]),
            user(event),
            text(&event["space"]),
            text(&event["mode"]),
            text(&event["kind"]),
            detail,
        ]
    };
    let heading = with_heading.then(|| {
        [
            "TIME (UTC)",
            "RUN",
            "USER",
            "SPACE",
            "MODE",
            "EVENT",
            "DETAIL",
        ]
        .map(String::from)
    });
    output::table(heading.into_iter().chain(parse(events)?.iter().map(row)))
}

pub fn run(record: &RunRecord) -> Result<()> {
    let events = parse(&record.events)?;
    let of_kind = |kind: &'static str| events.iter().filter(move |event| event["kind"] == kind);
    let (start, end) = (&events[0], of_kind("run.end").next());
    let number = |end: &Value, name: &str| end[name].as_f64().unwrap_or_default();
    let outcome = end.map_or("not finished, or its supervisor was killed".into(), |end| {
        if end["cut_off"] == true {
            return summary(end);
        }
        let (seconds, cpu, memory) = (
            number(end, "duration_us") / 1e6,
            number(end, "cpu_us") / 1e6,
            number(end, "peak_memory_bytes") / 1048576.0,
        );
        format!(
            "{} after {seconds:.3} s, with {cpu:.3} s of CPU and {memory:.1} MiB at its peak",
            summary(end)
        )
    });
    let mut facts = vec![
        ("Run", text(&start["run"])),
        ("Started", text(&start["time"])),
        ("By", user(start)),
        ("Space", text(&start["space"])),
    ];
    facts.extend([
        ("Mode", text(&start["mode"])),
        ("Folder", text(&start["cwd"])),
        ("Outcome", outcome),
        ("Posture", text(&start["posture"])),
    ]);
    if let Some(posture) = &record.posture {
        let posture: Summary = serde_json::from_str(posture.get())?;
        facts.push((
            "Worktree",
            format!(
                "{} ({})",
                posture.worktree,
                if posture.worktree_writable {
                    "writable"
                } else {
                    "read-only"
                }
            ),
        ));
        let lists = [
            ("Denied", posture.decided(Decision::Deny).to_string()),
            ("Asked", posture.decided(Decision::Ask).to_string()),
            ("Exceptions", posture.exceptions.join("; ")),
        ];
        facts.extend(lists.into_iter().filter(|(_, list)| !list.is_empty()));
        facts.push((
            "Host",
            format!(
                "Linux {}, Landlock ABI {}, Pinfold {}",
                posture.platform.kernel, posture.landlock.abi, posture.platform.pinfold
            ),
        ));
    }
    output::table(facts.into_iter().map(|(name, value)| [name.into(), value]))?;

    let denial = |event: &Value| {
        let mut counts = end
            .and_then(|end| end["denials"].as_array())
            .into_iter()
            .flatten();
        let count = counts
            .find(|count| {
                ["rule", "operation", "target"]
                    .iter()
                    .all(|key| count[key] == event[key])
            })
            .and_then(|count| count["count"].as_u64());
        summary(event)
            + &count
                .filter(|count| *count > 1)
                .map(|count| format!(" ({count} times)"))
                .unwrap_or_default()
    };
    let sections = [
        ("Processes", tree(start, of_kind("program").collect())),
        ("Requests", of_kind("request").map(summary).collect()),
        ("Denials", of_kind("denial").map(denial).collect()),
        ("Folded", of_kind("folded").map(summary).collect()),
    ];
    for (title, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
        output::write(format!("\n{title}:\n").as_bytes())?;
        lines
            .iter()
            .try_for_each(|line| output::line(format_args!("  {line}")))?;
    }
    Ok(())
}

/// Each program under the one that started it, or that it replaced.
fn tree(start: &Value, programs: Vec<&Value>) -> Vec<String> {
    let all: Vec<&Value> = [start].into_iter().chain(programs).collect();
    let (mut children, mut latest) = (vec![Vec::new(); all.len()], HashMap::new());
    for (index, program) in all.iter().enumerate().skip(1) {
        let parent = latest
            .get(&program["pid"])
            .or(latest.get(&program["parent"]));
        children[parent.copied().unwrap_or(0)].push(index);
        latest.insert(&program["pid"], index);
    }
    let (mut lines, mut stack) = (Vec::new(), vec![(0, 0)]);
    while let Some((index, depth)) = stack.pop() {
        lines.push("  ".repeat(depth) + &command(all[index]));
        stack.extend(
            children[index]
                .iter()
                .rev()
                .map(|child| (*child, (depth + 1).min(32))),
        );
    }
    lines
}
