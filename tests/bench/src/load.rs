//! Many callers at once, and what an idle daemon and its cells hold.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use crate::measure::{self, Job, at_least, at_most, heading, output, process};
use crate::rig::Rig;

/// Runs a second, with each job repeated on a thread of its own.
fn rate(callers: usize, job: impl Fn(usize) -> Result<Job<'static>>) -> Result<f64> {
    let jobs: Vec<Job> = (0..callers).map(job).collect::<Result<_>>()?;
    let began = Instant::now();
    let repeat = |mut job: Job<'static>| {
        std::thread::spawn(move || {
            let rounds = (0..100_000).take_while(|_| began.elapsed() < Duration::from_secs(3));
            rounds.map(|_| job().map(|()| 1.0)).sum::<Result<f64>>()
        })
    };
    let threads: Vec<_> = jobs.into_iter().map(repeat).collect();
    let done = threads
        .into_iter()
        .map(|thread| thread.join().map_err(|_| anyhow!("a caller failed"))?);
    Ok(done.sum::<Result<f64>>()? / began.elapsed().as_secs_f64())
}

pub fn callers(rig: &Rig) -> Result<()> {
    heading(&[
        "Runs a second in one space",
        "bubblewrap",
        "command",
        "socket",
        "socket of bubblewrap",
        "target",
    ]);
    for callers in [1, 8, 64] {
        let theirs = rate(callers, |_| Ok(process(rig.bubblewrap())))?;
        let command = rate(callers, |_| {
            Ok(process(rig.pinfold(&[
                "run",
                "--space",
                "chat",
                "--",
                "/bin/true",
            ])))
        })?;
        let socket = rate(callers, |_| {
            rig.over_socket(rig.in_space("chat", &["/bin/true"]))
        })?;
        println!(
            "| {callers} at once | {theirs:.0} | {command:.0} | {socket:.0} | {} |",
            at_least(socket / theirs, "x", 3.0)
        );
    }
    Ok(())
}

pub fn memory(rig: &Rig) -> Result<()> {
    const CELLS: usize = 500;
    let pid = rig.daemon.id();
    let private = |pid| measure::memory(pid, "smaps_rollup", &["Private_Clean", "Private_Dirty"]);
    heading(&["Memory", "measured", "target"]);
    rig.over_socket(rig.in_space("plan", &["/bin/true"]))?()?;
    println!(
        "| idle daemon, resident | {} |",
        at_most(measure::memory(pid, "status", &["VmRSS"])?, " MB", 15.0)
    );
    let before = private(pid)?;
    for name in (1..CELLS).map(|number| format!("cell{number}")) {
        output(&mut rig.pinfold(&["space", "create", &name, "--mode", "plan"]))?;
        rig.over_socket(rig.in_space(&name, &["/bin/true"]))?()?;
    }
    let mut total = private(pid)? - before;
    for thread in std::fs::read_dir(format!("/proc/{pid}/task"))? {
        for shim in std::fs::read_to_string(thread?.path().join("children"))
            .unwrap_or_default()
            .split_whitespace()
        {
            total += private(shim.parse()?)?;
        }
    }
    println!(
        "| each of {CELLS} idle cells, private, with its share of the daemon | {} |",
        at_most(total / CELLS as f64, " MB", 1.0)
    );
    Ok(())
}
