//! The report as one HTML page, with no script and nothing to fetch.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use pinfold_policy::{Decision, posture, printable};
use serde_json::Value;

use super::{HOUR_MS, Notable, Summary};
use crate::accounts::user_name;
use crate::store::event::timestamp;
use crate::store::{Reader, now_ms};

const MOST_BARS: i64 = 60;

fn minute(ms: i64) -> String {
    timestamp(ms).to_string()[..16].replace('T', " ")
}

fn text(value: &Value) -> String {
    printable(&value.as_str().map_or_else(|| value.to_string(), Into::into))
}

pub fn render(summary: &Summary, reader: &Reader) -> Markup {
    let host = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned();
    let denials: u64 = summary.by_rule.values().sum();
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "Pinfold audit report: " (host) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "Pinfold audit report" }
                p.quiet {
                    (host) ", " (reader.only.map_or("all users".into(), |uid| format!("events of {}", user_name(uid)))) ". "
                    @if let Some((first, last)) = summary.span { (minute(first)) " to " (minute(last)) " UTC. " }
                    "Made " (minute(now_ms())) " UTC. This page does not check the chain: " code { "pinfold audit verify" } " does."
                }
                div.figures {
                    @for (id, count, label) in [("runs", summary.runs, "runs"), ("denials", denials, "distinct denials"), ("postures", summary.postures_in_all as u64, "postures"), ("folded", summary.folded, "floods folded")] {
                        div { b id=(id) { (count) } (label) }
                    }
                }
                h2 { "Denials" }
                @if denials == 0 { p { "Nothing was denied." } } @else { div.pair { (over_time(summary)) (by_rule(summary)) } }
                h2 { "Notable runs" }
                p.quiet { "The latest that were refused, killed or denied something." }
                (table("notable", "Command and outcome", summary.notable.iter().rev(), |run| outcome(run, reader)))
                h2 { "Changes" }
                p.quiet { "The latest changes of spaces, policy and approvals." }
                (table("changes", "What", summary.changes.iter().rev(), change))
                h2 { "Postures in use" }
                @if summary.postures_in_all > summary.postures.len() { p.quiet { "The " (summary.postures.len()) " most used." } }
                @for (index, (digest, runs, posture)) in summary.postures.iter().enumerate() { (describe(digest, *runs, posture, index < 3)) }
            }
        }
    }
}

fn over_time(summary: &Summary) -> Markup {
    let (first, last) = summary
        .span
        .map_or((0, 0), |(first, last)| (first / HOUR_MS, last / HOUR_MS));
    let first = first.min(last - 23);
    let hours = (last - first) / MOST_BARS + 1;
    let bars: Vec<(i64, u64)> = (first..=last)
        .step_by(hours as usize)
        .map(|from| {
            (
                from,
                summary
                    .by_hour
                    .range(from..from + hours)
                    .map(|(_, count)| count)
                    .sum(),
            )
        })
        .collect();
    let highest = bars
        .iter()
        .map(|(_, count)| *count)
        .max()
        .unwrap_or(0)
        .max(1);
    html! {
        figure #over-time {
            figcaption { "Over time, " @if hours == 1 { "by the hour" } @else { (hours) " hours a bar" } ". The highest is " (highest) "." }
            div.columns {
                @for (from, count) in &bars {
                    i style={ "height:" ((count * 100).div_ceil(highest)) "%" } title={ (minute(from * HOUR_MS)) ": " (count) } {}
                }
            }
            div.axis { span { (minute(first * HOUR_MS)) } span { (minute((last + 1) * HOUR_MS)) } }
        }
    }
}

fn by_rule(summary: &Summary) -> Markup {
    let mut rules: Vec<_> = summary.by_rule.iter().collect();
    rules.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    html! {
        figure #by-rule {
            figcaption { "By class or rule." }
            table { @for (rule, count) in &rules {
                tr { td { (rule) } td.number { (count) } td.bar { i style={ "width:" ((*count * 100).div_ceil(*rules[0].1)) "%" } {} } }
            } }
        }
    }
}

fn table<'a>(
    id: &str,
    heading: &str,
    rows: impl ExactSizeIterator<Item = &'a Notable>,
    what: impl Fn(&Notable) -> Markup,
) -> Markup {
    html! {
        @if rows.len() == 0 { p { "None." } } @else {
            table id=(id) {
                tr { th { "Time" } th { "User" } th { "Space" } th { "Mode" } th { (heading) } }
                @for row in rows {
                    tr {
                        td.short { (minute(row.time)) }
                        td.short { (user_name(row.detail["actor"].as_i64().unwrap_or(row.uid) as u32)) }
                        td.short { (row.space.as_deref().unwrap_or_default()) }
                        td.short { (row.mode.as_deref().unwrap_or_default()) }
                        td { (what(row)) }
                    }
                }
            }
        }
    }
}

fn outcome(run: &Notable, reader: &Reader) -> Markup {
    let list = |name: &str| run.detail[name].as_array().into_iter().flatten();
    let command: String = list("argv")
        .map(text)
        .collect::<Vec<_>>()
        .join(" ")
        .chars()
        .take(300)
        .collect();
    html! {
        code { (command) }
        @if let Some(number) = run.run { " " span.quiet { (reader.store.run_id(number)) } }
        ul {
            @if let Some(reason) = run.detail.get("reason") { li { "Refused: " (text(reason)) } }
            @if run.detail["cut_off"] == true { li { "Cut off before its end was recorded." } }
            @if run.detail["timed_out"] == true { li { "Timed out." } } @else if let Some(signal) = run.detail["signal"].as_i64() { li { "Ended by signal " (signal) "." } }
            @for denial in list("denials").take(5) { li { b { (text(&denial["rule"])) } " " (text(&denial["operation"])) " " code { (text(&denial["target"])) } } }
            @if list("denials").count() > 5 { li { "and " (list("denials").count() - 5) " more" } }
        }
    }
}

fn change(change: &Notable) -> Markup {
    let detail = &change.detail;
    html! { @match &*change.kind {
        "policy" if !detail["since"].is_null() => { "The policy of " (text(&detail["since"])) " is still in force." }
        "policy" if detail["file"].is_null() => "The default policy came into force.",
        "policy" => { "Policy " code { (text(&detail["file"])) } " came into force." }
        "held" => { "The held copy of " code { (text(&detail["path"])) } ": " (text(&detail["action"])) }
        "approval" => { "Approval " (detail["approval"]) " (" (text(&detail["type"])) "): " (text(&detail["status"])) }
        _ => {
            "Space: " (text(&detail["action"]))
            @for key in ["mode", "autonomy"] {
                @if detail["before"].get(key).is_some_and(|before| *before != detail["terms"][key]) { ", from " (text(&detail["before"][key])) " to " (text(&detail["terms"][key])) }
            }
        }
    } }
}

fn describe(digest: &str, runs: u64, posture: &posture::Summary, is_open: bool) -> Markup {
    let (allowed, limited): (Vec<_>, Vec<_>) = posture
        .classes
        .iter()
        .partition(|(_, stance)| stance.decision == Decision::Allow);
    html! {
        details.posture open[is_open] {
            summary { b { (posture.mode) } " in " code { (posture.worktree) } " as " (user_name(posture.user.uid)) ": " (runs) @if runs == 1 { " run" } @else { " runs" } }
            p.quiet { code { (digest) } br; "Linux " (posture.platform.kernel) ", Landlock ABI " (posture.landlock.abi) ", Pinfold " (posture.platform.pinfold) }
            @if !limited.is_empty() {
                table {
                    tr { th { "Class" } th { "Decision" } th { "From" } th { "Strength" } th { "Mechanism and gap" } }
                    @for (class, stance) in limited {
                        @let strength = stance.strength.map_or("", |strength| strength.name());
                        tr {
                            td.short { (class) } td.short { (stance.decision) } td.short { (stance.source) } td.short { span class=(strength) { (strength) } }
                            td { (stance.mechanism.as_deref().unwrap_or_default()) ". " span.quiet { (stance.gap.as_deref().unwrap_or_default()) } }
                        }
                    }
                }
            }
            p { "Allowed: " @if allowed.is_empty() { "nothing" } (allowed.iter().map(|(class, _)| class.name()).collect::<Vec<_>>().join(", ")) "." }
            @if !posture.exceptions.is_empty() { p { "Exceptions:" } ul { @for exception in &posture.exceptions { li { (printable(exception)) } } } }
        }
    }
}
