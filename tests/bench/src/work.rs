//! Real work in a cell, against the same work with no sandbox.

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::measure::{self, at_least, at_most, heading, interleave, output, process};
use crate::rig::Rig;

/// Small C files, a hundred to a folder.
fn plant(folder: &Path, files: usize, functions: usize) -> Result<()> {
    for number in 0..files {
        let inner = folder.join((number / 100).to_string());
        fs::create_dir_all(&inner)?;
        let function = |index| {
            format!(
                "int f{number}_{index}(int n) {{ int s = 0; while (n--) s = s * {index} + n % {}; return s; }}\n",
                number + 2
            )
        };
        fs::write(
            inner.join(format!("{number}.c")),
            (0..functions).map(function).collect::<String>(),
        )?;
    }
    Ok(())
}

pub fn jobs(rig: &Rig) -> Result<()> {
    plant(&rig.path("repo/large"), 50_000, 30)?;
    plant(&rig.path("repo/program"), 30, 30)?;
    plant(&rig.path("repo/small"), 4000, 5)?;
    plant(&rig.path("repo/usual"), 4000, 150)?;
    output(&mut rig.command(&[
        "sh",
        "-ec",
        "tar cf small.tar small; tar czf usual.tgz usual; rm -r small usual; sync",
    ]))?;
    let (search, compile) = (
        "rg -c 'f4\\d+_7\\b' large",
        "cc -O2 -shared -o program.so program/0/*.c",
    );
    let (unpack, unzip) = (
        "tar xf small.tar; rm -r small",
        "tar xzf usual.tgz; rm -r usual",
    );
    // As for anyone but root, whose tar sets each file's owner and mode too.
    let unpack_as_user = "tar xf small.tar --no-same-owner --no-same-permissions; rm -r small";
    let unpack_twice =
        "for d in a b; do (mkdir -p $d; cd $d; tar xf ../small.tar; rm -r small) & done; wait";
    heading(&[
        "Work",
        "posture",
        "no sandbox, ms",
        "Pinfold, ms",
        "ratio",
        "target",
    ]);
    for (name, script, terms, target) in [
        (
            "search 50,000 files, no match",
            "! rg -c 'g4\\d+_7' large",
            "--mode=plan --preset=shell",
            1.05,
        ),
        (
            "search 50,000 files, 11,000 matches",
            search,
            "--mode=chat",
            1.05,
        ),
        ("compile 30 C files", compile, "--mode=chat", 1.05),
        ("compile 30 C files", compile, "--deny=fileDelete", 1.05),
        (
            "unpack and remove 4,000 files of 12 kB, gzip",
            unzip,
            "--mode=chat",
            1.8,
        ),
        (
            "unpack and remove 4,000 files of 400 B",
            unpack,
            "--mode=chat",
            1.8,
        ),
        (
            "the same, without setting owners and modes",
            unpack_as_user,
            "--mode=chat",
            1.8,
        ),
        (
            "two unpacks of 4,000 files of 400 B at once",
            unpack_twice,
            "--mode=chat",
            1.8,
        ),
        (
            "start 200 pipelines from a shell",
            "for n in $(seq 200); do /bin/true | /bin/true; done",
            "--mode=chat",
            1.8,
        ),
        (
            "unpack and remove 4,000 files of 400 B",
            unpack,
            "--deny=fileDelete",
            1.8,
        ),
    ] {
        let argv = ["sh", "-ec", script];
        let confined = [
            &["run", "--space=chat"],
            &*terms.split(' ').collect::<Vec<_>>(),
            &["--"],
            &argv,
        ]
        .concat();
        let timings = interleave(
            if script == compile { 11 } else { 31 },
            vec![process(rig.command(&argv)), process(rig.pinfold(&confined))],
        )?;
        let (bare, own) = (timings[0].median, timings[1].median);
        println!(
            "| {name} | `{terms}` | {bare:.0} | {own:.0} | {} |",
            at_most(own / bare, "x", target)
        );
    }
    Ok(())
}

pub fn sizes(rig: &Rig) -> Result<()> {
    heading(&["Size", "measured", "target"]);
    let produce = "dd if=/dev/zero bs=64k count=16384 status=none";
    let pipeline = |prefix: &str| {
        process(rig.command(&["sh", "-ec", &format!("{prefix} {produce} | cat >/dev/null")]))
    };
    let timings = interleave(
        7,
        vec![pipeline(""), pipeline("$PINFOLD run --space chat --")],
    )?;
    println!(
        "| 1 GiB of output, rate of a plain pipe | {} |",
        at_least(timings[0].median / timings[1].median, "x", 0.8)
    );
    let peak = measure::memory(rig.daemon.id(), "status", &["VmHWM"])?;
    println!(
        "| the daemon's peak memory after it | {} |",
        at_most(peak, " MB", 15.0)
    );

    let mut jobs = Vec::new();
    for (name, files) in [("few", 30), ("many", 300_000)] {
        plant(&rig.path(name), files, 0)?;
        output(&mut rig.command(&["git", "init", "-q", &format!("../{name}")]))?;
        let mut run = rig.embedded(&["run", "--", "/bin/true"]);
        run.current_dir(rig.path(name));
        jobs.push(process(run));
    }
    output(&mut rig.command(&["sync"]))?;
    let timings = interleave(300, jobs)?;
    println!(
        "| starting a cell on 300,000 files, against 30 | {} |",
        at_most(timings[1].median / timings[0].median, "x", 1.05)
    );
    Ok(())
}
