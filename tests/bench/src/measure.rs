//! Timing, and the tables that it is printed in.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

pub type Job<'a> = Box<dyn FnMut() -> Result<()> + Send + 'a>;

/// Milliseconds.
#[derive(Clone, Copy)]
pub struct Timing {
    pub median: f64,
    pub p99: f64,
}

impl Timing {
    pub fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        Self {
            median: samples[samples.len() / 2],
            p99: samples[samples.len() * 99 / 100],
        }
    }
}

/// Does each job once a round, in an order that changes, so that all meet the same noise.
pub fn interleave(rounds: usize, mut jobs: Vec<Job>) -> Result<Vec<Timing>> {
    let (mut samples, mut order) = (vec![Vec::new(); jobs.len()], Vec::from_iter(0..jobs.len()));
    let (warm_up, mut seed) = (rounds.div_ceil(20), 1u64);
    for round in 0..warm_up + rounds {
        order.sort_by_cached_key(|_| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            seed
        });
        for &index in &order {
            let began = Instant::now();
            jobs[index]()?;
            if round >= warm_up {
                samples[index].push(began.elapsed().as_secs_f64() * 1e3);
            }
        }
    }
    Ok(samples.into_iter().map(Timing::of).collect())
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output()?;
    ensure!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// A whole process, with its output taken through pipes as a harness would.
pub fn process(mut command: Command) -> Job<'static> {
    Box::new(move || output(&mut command).map(drop))
}

/// A sum of lines of a file in `/proc/PID`, in megabytes.
pub fn memory(pid: u32, file: &str, labels: &[&str]) -> Result<f64> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}"))?;
    let lines = text
        .lines()
        .filter_map(|line| line.split_once(':'))
        .filter(|(label, _)| labels.contains(label));
    lines
        .map(|(_, amount)| Ok(amount.trim_end_matches("kB").trim().parse::<f64>()? * 1.024e-3))
        .sum()
}

pub fn heading(columns: &[&str]) {
    println!(
        "\n| {} |\n|{}",
        columns.join(" | "),
        "---|".repeat(columns.len())
    );
}

/// A figure beside the most that it may be.
pub fn at_most(figure: f64, unit: &str, target: f64) -> String {
    judged(figure, unit, target, figure <= target)
}

pub fn at_least(figure: f64, unit: &str, target: f64) -> String {
    judged(figure, unit, target, figure >= target)
}

fn judged(figure: f64, unit: &str, target: f64, is_met: bool) -> String {
    let digits = if figure < 10.0 { 2 } else { 0 };
    format!(
        "{figure:.digits$}{unit} | {target}{unit}{}",
        if is_met { "" } else { ", **missed**" }
    )
}
