//! Reading a trail of a million events.

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::Result;
use pinfold_client::protocol::{ListEvents, Run};

use crate::latency;
use crate::measure::{self, at_least, at_most, heading, interleave, process};
use crate::rig::Rig;

const EVENTS: i64 = 1_000_000;

/// Runs in a cell. Each `exec` is recorded before it fails, which makes events quickly.
pub fn noise() -> Result<()> {
    let program = "/tmp/compiler";
    let mut file = fs::File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o755)
        .open(program)?;
    // While the file is open for writing, it cannot be executed.
    file.write_all(b"\n")?;
    for number in 0..180 {
        _ = Command::new(program)
            .args([
                "-O2",
                "-c",
                &format!("src/module_{number}.c"),
                "-o",
                "out.o",
            ])
            .exec();
    }
    (0..18).for_each(|number| _ = fs::create_dir(format!("denied-{number}")));
    Ok(())
}

pub fn million(rig: &Rig) -> Result<()> {
    fs::copy(std::env::current_exe()?, rig.path("repo/noise"))?;
    let mut client = rig.connect()?;
    // The rare event that a search must go through the whole trail for.
    client.call(&rig.in_space("chat", &["touch", ".git/config"]))?;
    let noise = Run {
        mode: Some("review".parse()?),
        ..rig.in_space("plan", &["./noise", "noise"])
    };
    let plain = rig.in_space("chat", &["./noise", "noise"]);
    let events = loop {
        match client
            .call(&ListEvents {
                limit: Some(1),
                ..ListEvents::default()
            })?
            .last
        {
            last @ EVENTS.. => break last as f64,
            _ => [&noise, &plain]
                .repeat(20)
                .into_iter()
                .try_for_each(|call| client.call(call).map(drop))?,
        }
    };
    heading(&["With a million events", "measured", "target"]);
    for filter in [
        "--class=protectedPath",
        "--space=plan --since=1h",
        "--mode=orchestrate",
        "--user=0 --until=2001-01-01",
    ] {
        let list =
            rig.pinfold(&[&["audit", "list"], &*filter.split(' ').collect::<Vec<_>>()].concat());
        println!(
            "| `audit list {filter}` | {} |",
            at_most(interleave(21, vec![process(list)])?[0].median, " ms", 50.0)
        );
    }
    for words in ["verify", "export --format=jsonl", "export --format=ocsf"] {
        let mut command =
            rig.pinfold(&[&["audit"], &*words.split(' ').collect::<Vec<_>>()].concat());
        let job = move || {
            anyhow::ensure!(
                command.stdout(Stdio::null()).status()?.success(),
                "{words} failed"
            );
            Ok(())
        };
        let rate = events / interleave(3, vec![Box::new(job)])?[0].median;
        println!(
            "| `audit {words}`, events a second | {} |",
            at_least(rate, "k", 200.0)
        );
    }
    let peak = measure::memory(rig.daemon.id(), "status", &["VmHWM"])?;
    println!(
        "| the daemon's peak memory | {} |",
        at_most(peak, " MB", 50.0)
    );
    latency::warm_runs(
        rig,
        [(
            "chat, with a million events".into(),
            rig.in_space("chat", &["/bin/true"]),
        )]
        .into_iter(),
    )
}
