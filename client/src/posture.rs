//! `pinfold posture` and `pinfold profile`, and the options that choose a posture.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::Result;
use pinfold_client::protocol::{GetPosture, GetProfile, ModeProfile, SealedPosture};
use pinfold_policy::harness::Surface;
use pinfold_policy::posture::{GuardKind, Network};
use pinfold_policy::{Bytes, EffectClass, Limits, Mode, OsText, Pattern, Policy, Request, Terms};

use crate::{link, output, prove};

#[derive(clap::Args)]
pub struct Choice {
    /// Use this space's worktree, mode and warm cell
    #[arg(long, value_name = "NAME", conflicts_with = "worktree")]
    space: Option<String>,
    /// [default: the enclosing git checkout, or the current folder]
    #[arg(long, value_name = "DIR")]
    worktree: Option<PathBuf>,
    /// chat, review, plan or orchestrate. With a space it may only tighten [default: chat]
    #[arg(long)]
    mode: Option<Mode>,
    /// Deny an effect class too, such as gitPush. `pinfold posture` lists them
    #[arg(long, value_name = "CLASS", value_delimiter = ',')]
    deny: Vec<EffectClass>,
    /// Add a set of exceptions: shell, git-auth, claude-code, or one from the policy
    #[arg(long = "preset", value_name = "NAME", value_delimiter = ',')]
    presets: Vec<String>,
    /// Keep tools from changing what matches this .gitignore pattern
    #[arg(long, value_name = "PATTERN")]
    protect: Vec<Pattern>,
    /// The policy to use when there is no daemon
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Limit the cell's memory, as in 2G
    #[arg(long, value_name = "SIZE")]
    memory: Option<Bytes>,
    /// Limit the cell's processes and threads
    #[arg(long, value_name = "N", value_parser = parse_count)]
    processes: Option<NonZeroU32>,
    /// Limit the cell's CPU; 100 is one core
    #[arg(long, value_name = "N", value_parser = parse_count)]
    cpu_percent: Option<NonZeroU32>,
}

fn parse_count(text: &str) -> Result<NonZeroU32, &'static str> {
    text.parse().map_err(|_| "write a whole number above 0")
}

/// The caller's environment. A variable whose name is not text cannot be passed on.
pub fn environment() -> BTreeMap<String, OsText> {
    std::env::vars_os()
        .filter_map(|(name, value)| {
            Some((
                name.into_string().ok().filter(|name| !name.contains('='))?,
                value.into(),
            ))
        })
        .collect()
}

impl Choice {
    pub fn into_call(self) -> Result<GetPosture> {
        let worktree = link::worktree(self.space.as_deref(), self.worktree)?;
        let limits = Limits {
            memory: self.memory,
            processes: self.processes,
            cpu_percent: self.cpu_percent,
        };
        Ok(GetPosture {
            space: self.space,
            worktree,
            mode: self.mode,
            deny: self.deny.into(),
            presets: self.presets,
            protect: self.protect,
            limits,
            env: environment(),
        })
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  pinfold posture --mode plan\n  pinfold posture --space work --prove"
)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// Try each denied effect on a throwaway fixture, beside a control. Exits with 1 if one gets through
    #[arg(long)]
    prove: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self) -> Result<u8> {
        link::with_client(self.choice.policy.clone(), |client| {
            let call = self.choice.into_call()?;
            let sealed = client.call(&call)?;
            match (self.prove, self.json) {
                (true, json) => return prove::prove(client, &call, &sealed, json),
                (false, true) => output::json(&sealed)?,
                (false, false) => print(&sealed)?,
            }
            Ok(0)
        })
    }
}

fn print(SealedPosture { digest, posture }: &SealedPosture) -> Result<()> {
    let hidden = posture
        .guards
        .iter()
        .filter(|guard| guard.kind == GuardKind::Hidden)
        .count();
    let patterns: Vec<String> = posture
        .protection
        .protect
        .iter()
        .flatten()
        .map(ToString::to_string)
        .collect();
    let network = match posture.network {
        Network::Host => "the host's",
        Network::Loopback => "the cell's own loopback only",
        Network::Gateway(_) => "through the gateway",
    };
    let Limits {
        memory,
        processes,
        cpu_percent,
    } = posture.limits;
    let limits = [
        memory.map(|it| format!("memory {it}")),
        processes.map(|it| format!("{it} processes")),
        cpu_percent.map(|it| format!("{it}% CPU")),
    ];
    let limits: Vec<String> = limits.into_iter().flatten().collect();
    let facts = [
        ("Mode", posture.mode.to_string()),
        (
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
        ),
        ("Network", network.into()),
        ("Hidden", format!("{hidden} paths")),
        (
            "Protected",
            match posture.worktree_writable {
                true => ["git's files, the built-in names".into()]
                    .into_iter()
                    .chain(patterns)
                    .collect::<Vec<_>>()
                    .join(", "),
                false => "the whole worktree".into(),
            },
        ),
        (
            "Limits",
            if limits.is_empty() {
                "none".into()
            } else {
                limits.join(", ")
            },
        ),
        (
            "Host",
            format!(
                "Linux {}, Landlock ABI {}, Pinfold {}",
                posture.platform.kernel, posture.landlock.abi, posture.platform.pinfold
            ),
        ),
        ("Digest", digest.clone()),
    ];
    output::table(facts.map(|(name, value)| [name.into(), value]))?;
    output::line("")?;
    let rows = posture.classes.iter().map(|(class, stance)| {
        let strength = stance.strength.map_or("", |strength| strength.name());
        [
            class.name(),
            stance.decision.name(),
            stance.source.name(),
            strength,
            stance.mechanism.as_deref().unwrap_or_default(),
        ]
        .map(String::from)
    });
    output::table(
        [["CLASS", "DECISION", "FROM", "STRENGTH", "MECHANISM"].map(String::from)]
            .into_iter()
            .chain(rows),
    )?;
    let gaps = posture
        .classes
        .iter()
        .filter_map(|(class, stance)| Some(format!("{class}: {}", stance.gap.as_ref()?)))
        .collect();
    for (title, items) in [("Gaps", &gaps), ("Exceptions", &posture.exceptions)]
        .into_iter()
        .filter(|(_, items)| !items.is_empty())
    {
        output::write(format!("\n{title}:\n").as_bytes())?;
        items
            .iter()
            .try_for_each(|item| output::line(format_args!("  {item}")))?;
    }
    Ok(())
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pinfold profile plan\n  pinfold profile --space work --json")]
pub struct ProfileArgs {
    /// chat, review, plan or orchestrate
    #[arg(required_unless_present = "space")]
    mode: Option<Mode>,
    /// Apply this space's denials and the policy's too
    #[arg(long, value_name = "NAME")]
    space: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl ProfileArgs {
    pub fn execute(self) -> Result<()> {
        let Self { mode, space, json } = self;
        let profile = match space {
            Some(_) => link::with_client(None, |client| {
                Ok(client.call(&GetProfile {
                    space,
                    mode,
                    tools: None,
                })?)
            })?,
            None => ModeProfile::new(
                &Surface::new(&Terms::settle(
                    &Policy::default(),
                    None,
                    &Request {
                        mode,
                        ..Request::default()
                    },
                )?),
                None,
            ),
        };
        if json {
            return output::json(&profile);
        }
        let facts = [
            ("Mode", format!("{} ({})", profile.mode, profile.label)),
            (
                "Worktree",
                if profile.worktree_writable {
                    "writable"
                } else {
                    "read-only"
                }
                .into(),
            ),
            ("Highest tier", profile.highest_tier.to_string()),
            (
                "Must deliver",
                profile
                    .must_deliver
                    .map_or("nothing", |verb| verb.name())
                    .into(),
            ),
            (
                "Denied",
                if profile.denied.is_empty() {
                    "nothing".into()
                } else {
                    profile.denied.to_string()
                },
            ),
            (
                "Pinned",
                profile
                    .pinned
                    .iter()
                    .map(|verb| verb.name())
                    .collect::<Vec<_>>()
                    .join(", "),
            ),
        ];
        output::table(facts.map(|(name, value)| [name.into(), value]))?;
        output::write(b"\nPreamble:\n")?;
        profile
            .preamble
            .lines()
            .try_for_each(|line| output::line(format!("  {line}").trim_end()))
    }
}
