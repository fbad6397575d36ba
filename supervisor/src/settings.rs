//! The policy in force, loaded from its file.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use pinfold_policy::host::Identity;
use pinfold_policy::{Floor, OsText, Policy};

use crate::accounts;
use crate::gateway::Upstream;

pub struct Settings {
    pub policy: Policy,
    pub file: Option<PathBuf>,
    /// The file's text, for the trail.
    pub text: String,
    user_floors: Vec<(u32, Floor)>,
    group_floors: Vec<(u32, Floor)>,
    auditors: Option<u32>,
    /// Made when first needed, as reading the system's authorities takes milliseconds.
    pub(crate) upstream: OnceLock<Upstream>,
}

impl Settings {
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let Some(file) = file else {
            return Self::of(Policy::default());
        };
        let name = OsText::from(file);
        let mut bytes = Vec::new();
        let read = std::fs::File::open(file).and_then(|file| {
            file.take(Policy::MAX_BYTES as u64 + 1)
                .read_to_end(&mut bytes)
        });
        read.with_context(|| format!("cannot read the policy {name}"))?;
        let policy = Policy::parse(&bytes).map_err(|error| anyhow!("{name}:{error}"))?;
        let settings = Self::of(policy).with_context(|| name.to_string())?;
        Ok(Self {
            file: Some(std::path::absolute(file)?),
            text: String::from_utf8(bytes)?,
            ..settings
        })
    }

    /// Checks what a policy names on this host: users, groups, authorities and the proxy.
    pub fn of(policy: Policy) -> Result<Self> {
        let gid = |name: &String| {
            accounts::gid_of(name).with_context(|| format!("there is no group {name:?}"))
        };
        let uid = |name: &String| {
            accounts::uid_of(name).with_context(|| format!("there is no user {name:?}"))
        };
        Upstream::check(&policy.network)?;
        Ok(Self {
            user_floors: policy
                .users
                .iter()
                .map(|(name, floor)| Ok((uid(name)?, floor.clone())))
                .collect::<Result<_>>()?,
            group_floors: policy
                .groups
                .iter()
                .map(|(name, floor)| Ok((gid(name)?, floor.clone())))
                .collect::<Result<_>>()?,
            auditors: policy.audit.group.as_ref().map(gid).transpose()?,
            upstream: OnceLock::new(),
            file: None,
            text: String::new(),
            policy,
        })
    }

    pub(crate) fn policy_for(&self, user: &Identity) -> Policy {
        let own = self.user_floors.iter().filter(|(uid, _)| *uid == user.uid);
        let by_group = self
            .group_floors
            .iter()
            .filter(|(gid, _)| is_member(user, *gid));
        self.policy
            .with_floors(own.chain(by_group).map(|(_, floor)| floor))
    }

    pub(crate) fn is_auditor(&self, user: &Identity) -> bool {
        self.auditors.is_some_and(|gid| is_member(user, gid))
    }
}

fn is_member(user: &Identity, gid: u32) -> bool {
    user.gid == gid || user.groups.contains(&gid)
}
