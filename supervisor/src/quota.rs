//! Counts what each user holds.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pinfold_protocol::api::{Code, Error};

#[derive(Default, Clone)]
pub struct Quota(Arc<Mutex<HashMap<u32, usize>>>);

/// One unit, given back when dropped.
pub struct Share(Quota, u32);

impl Quota {
    /// `what` is the key under `[per_user]` that `most` comes from.
    pub fn take(&self, uid: u32, most: usize, what: &str) -> Result<Share, Error> {
        let mut held = self.0.lock();
        let count = held.entry(uid).or_default();
        if *count >= most {
            return Err(over_quota(most, what));
        }
        *count += 1;
        Ok(Share(self.clone(), uid))
    }

    pub fn total(&self) -> usize {
        self.0.lock().values().sum()
    }
}

pub fn over_quota(most: usize, what: &str) -> Error {
    Code::OVER_QUOTA.because(format_args!(
        "you already have {most} {what}, the most that the policy allows ([per_user] {what})"
    ))
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0
            .0
            .lock()
            .entry(self.1)
            .and_modify(|count| *count -= 1);
    }
}
