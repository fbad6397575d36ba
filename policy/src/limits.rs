//! Resource limits for a cell.

use std::fmt;
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::serde_as_text;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub memory: Option<Bytes>,
    /// Processes and threads together.
    pub processes: Option<NonZeroU32>,
    /// 100 is one core.
    pub cpu_percent: Option<NonZeroU32>,
}

impl Limits {
    /// The lower of each limit.
    pub fn least(self, other: Self) -> Self {
        fn lower<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
            a.into_iter().chain(b).min()
        }
        Self {
            memory: lower(self.memory, other.memory),
            processes: lower(self.processes, other.processes),
            cpu_percent: lower(self.cpu_percent, other.cpu_percent),
        }
    }
}

/// What one user may hold of a daemon at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quotas {
    /// With none, not even root could reload the policy.
    pub connections: NonZeroUsize,
    pub cells: usize,
    pub runs: usize,
    pub spaces: usize,
    /// For each cell. Unset, it is half of the host's memory.
    pub scratch: Option<Bytes>,
}

impl Default for Quotas {
    fn default() -> Self {
        let connections = const { NonZeroUsize::new(1024).unwrap() };
        Self {
            connections,
            cells: 512,
            runs: 1024,
            spaces: 4096,
            scratch: None,
        }
    }
}

/// A size such as `512M` or `8G`. Units are powers of 1024, as for cgroups and tmpfs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(NonZeroU64);

const UNITS: [(&str, u32); 5] = [("T", 40), ("G", 30), ("M", 20), ("K", 10), ("", 0)];

impl Bytes {
    pub fn get(self) -> u64 {
        self.0.get()
    }
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.to_uppercase();
        let bare = upper
            .strip_suffix("IB")
            .or(upper.strip_suffix('B'))
            .unwrap_or(&upper);
        UNITS
            .iter()
            .find_map(|(unit, shift)| {
                let number: u64 = bare.strip_suffix(unit)?.trim().parse().ok()?;
                NonZeroU64::new(number.checked_mul(1 << shift)?).map(Self)
            })
            .ok_or_else(|| format!("{text:?} is not a size; write a whole number above 0 with K, M, G or T, as in \"512M\""))
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, shift) = UNITS
            .into_iter()
            .find(|(_, shift)| self.0.trailing_zeros() >= *shift)
            .unwrap_or_default();
        write!(f, "{}{unit}", self.get() >> shift)
    }
}

serde_as_text!(Bytes);
