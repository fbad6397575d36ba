//! The benchmark. It prints Markdown tables, each figure beside its baseline from the same run.

mod chart;
mod gateway;
mod latency;
mod load;
mod measure;
mod rig;
mod trail;
mod work;

use anyhow::{Result, ensure};
use rig::Rig;

type Part = (&'static str, fn(&Rig) -> Result<()>);

const PARTS: [Part; 9] = [
    ("latency", latency::interfaces),
    ("postures", latency::postures),
    ("clients", latency::clients),
    ("callers", load::callers),
    ("memory", load::memory),
    ("work", work::jobs),
    ("size", work::sizes),
    ("gateway", gateway::traffic),
    ("trail", trail::million),
];

fn main() -> Result<()> {
    let mut chosen: Vec<String> = std::env::args().skip(1).collect();
    if chosen == ["noise"] {
        return trail::noise();
    }
    let flag = chosen.iter().position(|word| word == "--chart");
    let chart = flag.and_then(|at| chosen.drain(at..chosen.len().min(at + 2)).nth(1));
    let names = PARTS.map(|(name, _)| name);
    ensure!(
        chosen.iter().all(|name| names.contains(&&**name)),
        "the parts are: {}",
        names.join(", ")
    );
    for (name, part) in PARTS {
        if chosen.is_empty() || chosen.iter().any(|it| it == name) {
            part(&Rig::new(chart.clone())?)?;
        }
    }
    Ok(())
}
