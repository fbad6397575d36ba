//! One call of `/bin/true`, through each interface and under each posture.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use pinfold_client::protocol::Run;
use pinfold_policy::{ClassSet, EffectClass};
use serde_json::{Value, json};

use crate::chart;
use crate::measure::{Job, Timing, at_most, heading, interleave, output, process};
use crate::rig::Rig;

const TRUE: &str = "/bin/true";
const BASELINES: [&str; 2] = ["bare spawn", "bubblewrap"];

pub fn interfaces(rig: &Rig) -> Result<()> {
    heading(&[
        "`/bin/true`, median (p99) in ms",
        "bare spawn",
        "bubblewrap",
        "Pinfold",
        "ratio",
        "target",
    ]);
    let (mut bars, mut baselines) = (Vec::new(), [Vec::new(), Vec::new()]);
    for mode in ["plan", "chat"] {
        let warm = rig.in_space(mode, &[TRUE]);
        let fresh = Run {
            space: None,
            worktree: Some(rig.path("repo").into()),
            mode: Some(mode.parse()?),
            ..warm.clone()
        };
        // Each with the index of its baseline, and its target.
        for (name, baseline, target, job) in [
            ("socket, warm space", 0, 1.35, rig.over_socket(warm)?),
            (
                "command, warm space",
                1,
                0.35,
                process(rig.pinfold(&["run", "--space", mode, "--", TRUE])),
            ),
            ("socket, fresh cell", 1, 0.8, rig.over_socket(fresh)?),
            (
                "command, embedded",
                1,
                1.5,
                process(rig.embedded(&["run", "--mode", mode, "--", TRUE])),
            ),
        ] {
            let timings = interleave(600, vec![rig.bare(), process(rig.bubblewrap()), job])?;
            let cells: String = timings
                .iter()
                .map(|Timing { median, p99 }| format!("{median:.2} ({p99:.2}) | "))
                .collect();
            let ratio = at_most(
                timings[2].median / timings[baseline].median,
                ["x bare", "x bubblewrap"][baseline],
                target,
            );
            println!("| {name}, {mode} | {cells}{ratio} |");
            baselines
                .iter_mut()
                .zip(&timings)
                .for_each(|(medians, timing)| medians.push(timing.median));
            bars.push((format!("{name}, {mode}"), timings[2].median));
        }
    }
    bars.splice(
        ..0,
        BASELINES
            .map(String::from)
            .into_iter()
            .zip(baselines.map(|medians| Timing::of(medians).median)),
    );
    Ok(rig
        .chart
        .iter()
        .try_for_each(|file| std::fs::write(file, chart::draw(&bars, BASELINES.len())))?)
}

pub fn postures(rig: &Rig) -> Result<()> {
    let denying = |class: &EffectClass| {
        (
            format!("chat, {class} denied"),
            Run {
                deny: ClassSet::of(&[*class]),
                ..rig.in_space("chat", &[TRUE])
            },
        )
    };
    let modes = ["plan", "chat"].map(|mode| (mode.to_owned(), rig.in_space(mode, &[TRUE])));
    warm_runs(
        rig,
        modes
            .into_iter()
            .chain(EffectClass::ALL.iter().map(denying)),
    )
}

pub fn warm_runs(rig: &Rig, calls: impl Iterator<Item = (String, Run)>) -> Result<()> {
    heading(&[
        "Warm run over the socket",
        "median ms",
        "of bare",
        "target",
        "p99 of bare p99",
        "target",
    ]);
    for (name, call) in calls {
        let timings = interleave(2000, vec![rig.bare(), rig.over_socket(call)?])?;
        let (bare, own) = (timings[0], timings[1]);
        let (median, p99) = (
            at_most(own.median / bare.median, "x", 1.35),
            at_most(own.p99 / bare.p99, "x", 2.0),
        );
        println!("| {name} | {:.2} | {median} | {p99} |", own.median);
    }
    Ok(())
}

fn mcp(rig: &Rig, tool: &'static str, arguments: Value) -> Result<Job<'static>> {
    let mut server = rig
        .pinfold(&["mcp", "--space", "chat"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut to = server.stdin.take().context("no pipe")?;
    let mut from = BufReader::new(server.stdout.take().context("no pipe")?).lines();
    // The server ends when its input closes.
    std::thread::spawn(move || server.wait());
    let mut id = 0;
    let mut call = move |method: &str, params: Value| {
        id += 1;
        to.write_all(
            format!(
                "{}\n",
                json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params })
            )
            .as_bytes(),
        )?;
        anyhow::Ok(serde_json::from_str::<Value>(
            &from.next().context("no answer")??,
        )?)
    };
    let client = json!({ "name": "bench", "version": "1" });
    call(
        "initialize",
        json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client }),
    )?;
    Ok(Box::new(move || {
        let answer = call(
            "tools/call",
            json!({ "name": tool, "arguments": arguments }),
        )?;
        ensure!(answer["result"]["isError"] == false, "{answer}");
        Ok(())
    }))
}

pub fn clients(rig: &Rig) -> Result<()> {
    heading(&["Client", "median ms", "added to the socket call", "target"]);
    let jobs = vec![
        rig.over_socket(rig.in_space("chat", &["bash", "-c", "true"]))?,
        mcp(rig, "bash", json!({ "command": "true" }))?,
        rig.over_socket(rig.in_space("chat", &["cat", ".git/HEAD"]))?,
        mcp(rig, "read_file", json!({ "path": ".git/HEAD" }))?,
    ];
    let timings = interleave(1000, jobs)?;
    for (name, pair) in ["MCP `bash`", "MCP `read_file`, against `cat`"]
        .iter()
        .zip(timings.chunks(2))
    {
        println!(
            "| {name} | {:.2} | {} |",
            pair[1].median,
            at_most(pair[1].median - pair[0].median, " ms", 0.5)
        );
    }
    let here = env!("CARGO_MANIFEST_DIR");
    let mut python = rig.command(&["/usr/bin/python3", "-B", &format!("{here}/client.py")]);
    let printed = output(python.env("PYTHONPATH", format!("{here}/../../client/python")))?;
    let medians: Vec<f64> = printed
        .split_whitespace()
        .map(|word| Ok(word.parse::<f64>()? * 1e3))
        .collect::<Result<_>>()?;
    for (name, median) in ["Python, blocking", "Python, asyncio"]
        .iter()
        .zip(&medians[1..])
    {
        println!(
            "| {name} | {median:.2} | {} |",
            at_most(median - medians[0], " ms", 0.1)
        );
    }
    Ok(())
}
