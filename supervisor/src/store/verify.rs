//! Checks the trail: the chain, its signatures, the postures that it names and the search slices.

use std::collections::HashSet;

use anyhow::Result;
use ed25519_dalek::VerifyingKey;
use pinfold_protocol::api::{Checked, Code, Error, Fault, Verdict, Verify};
use rusqlite::OptionalExtension;

use super::event::{Head, Row};
use super::upkeep::{BLOCK, SLICES_OF_BLOCK};
use super::{Reader, Store, failed, signer};

/// A head that the chain must pass through, and where it was written down.
type Witness = (Head, &'static str);

struct Walk<'a> {
    reader: &'a Reader<'a>,
    key: VerifyingKey,
    witnesses: Vec<Witness>,
    head: Head,
    events: i64,
    signed: i64,
}

fn fault(event: i64, reason: impl Into<String>) -> Result<Option<Fault>> {
    Ok(Some(Fault {
        event,
        reason: reason.into(),
    }))
}

impl Store {
    /// The head file is read before the database, which can then only be ahead of it.
    pub fn verify(&self, query: &Verify, progress: impl FnMut(Checked)) -> Result<Verdict, Error> {
        self.check_place()?;
        let bad = |what: &str| Code::INVALID_PARAMS.because(what);
        let saved = query.head.as_ref().map(|text| {
            Head::parse(text)
                .ok_or_else(|| bad("a head is NUMBER:HASH, as `audit verify` prints it"))
        });
        let key = match &query.key {
            Some(text) => hex::FromHex::from_hex(text.trim())
                .ok()
                .and_then(|bytes| VerifyingKey::from_bytes(&bytes).ok()),
            None => Some(self.signing_key().map_err(failed)?.verifying_key()),
        };
        let key =
            key.ok_or_else(|| bad("a key is 64 hexadecimal digits, as `audit verify` prints it"))?;
        let witnesses = [
            (saved.transpose()?, "the saved head"),
            (
                self.kept_head().map_err(failed)?,
                "the head kept beside the database",
            ),
        ];
        let witnesses = witnesses
            .into_iter()
            .filter_map(|(head, name)| Some((head?, name)))
            .collect();
        let reader = self.reader(None)?;
        let mut walk = Walk {
            reader: &reader,
            key,
            witnesses,
            head: Head::default(),
            events: 0,
            signed: 0,
        };
        let fault = match walk.up_to(i64::MAX, progress).map_err(failed)? {
            None => reader.check_slices().map_err(failed)?,
            found => found,
        };
        Ok(Verdict {
            events: walk.events,
            head: walk.head.to_string(),
            signed: walk.signed,
            key: hex::encode(key),
            fault,
        })
    }
}

impl Reader<'_> {
    pub(super) fn is_sound_up_to(&self, last: i64) -> Result<bool> {
        let key = self.store.signing_key()?.verifying_key();
        let witnesses = self
            .store
            .kept_head()?
            .map(|head| (head, ""))
            .into_iter()
            .collect();
        Ok(Walk {
            reader: self,
            key,
            witnesses,
            head: Head::default(),
            events: 0,
            signed: 0,
        }
        .up_to(last, |_| {})?
        .is_none())
    }

    /// A false slice would hide events from searches.
    fn check_slices(&self) -> Result<Option<Fault>> {
        let range = "SELECT coalesce((SELECT min(seq) FROM events), 0) / 2048, coalesce((SELECT max(block) FROM slices), -1)";
        let (first, last): (i64, i64) = self
            .db
            .query_row(range, [], |row| Ok((row.get(0)?, row.get(1)?)))?;
        if (last + 1).saturating_mul(BLOCK) > self.last {
            return if last < 0 {
                Ok(None)
            } else {
                fault(self.last + 1, "the search slices go on past the last event")
            };
        }
        let mut missing = self.db.prepare(&format!(
            "{SLICES_OF_BLOCK} EXCEPT SELECT * FROM slices WHERE block = ?1 ORDER BY 2 LIMIT 1"
        ))?;
        for block in first..=last {
            if let Some(event) = missing.query_row([block], |row| row.get(1)).optional()? {
                return fault(event, "the search slices hide it");
            }
        }
        Ok(None)
    }
}

impl Walk<'_> {
    fn up_to(&mut self, last: i64, mut progress: impl FnMut(Checked)) -> Result<Option<Fault>> {
        let (db, store) = (&self.reader.db, self.reader.store);
        if let Some((base, signature)) = signer::base(db)? {
            if !store.is_signed(&self.key, &base, true, &signature) {
                return fault(
                    base.seq,
                    "the pruning of the events up to it is not signed with the key",
                );
            }
            self.head = base;
        }
        let first = self.head.seq;
        let mut heads = db.prepare("SELECT seq, hash, signature FROM checkpoints WHERE NOT is_base AND seq BETWEEN ? AND ? ORDER BY seq")?;
        let mut heads = heads.query_map((first + 1, last), signer::signed_head)?;
        let (mut next, mut newest) = (heads.next().transpose()?, None);

        let (mut postures, mut line) = (HashSet::new(), Vec::new());
        let mut events = db.prepare("SELECT * FROM events WHERE seq <= ? ORDER BY seq")?;
        let mut events = events.query([last])?;
        while let Some(row) = events.next()? {
            let seq = self.head.seq + 1;
            let Ok(row) = Row::read(row) else {
                return fault(seq, "it was changed");
            };
            if row.seq != seq {
                return if row.seq < seq {
                    fault(row.seq, "it was put before the chain's start")
                } else {
                    fault(seq, "it is missing")
                };
            }
            let head = Head {
                seq,
                hash: row.chain(&store.trail, &self.head.hash, &mut line),
            };
            if head.hash != row.hash {
                return fault(seq, "it was changed");
            }
            if let Some(digest) = row.posture.filter(|digest| !postures.contains(*digest)) {
                if self
                    .reader
                    .posture(digest)?
                    .is_none_or(|json| pinfold_policy::digest(json.as_bytes()) != digest)
                {
                    return fault(seq, "its posture is missing or was changed");
                }
                postures.insert(digest.to_owned());
            }
            if let Some((signed, signature)) = next.take_if(|(signed, _)| signed.seq == seq) {
                if signed != head {
                    return fault(
                        self.signed.max(first) + 1,
                        format!("the chain was rewritten between it and the checkpoint at {seq}"),
                    );
                }
                (self.signed, newest, next) =
                    (seq, Some((signed, signature)), heads.next().transpose()?);
            }
            if let Some((_, name)) = self
                .witnesses
                .iter()
                .find(|(witness, _)| witness.seq == seq && *witness != head)
            {
                return fault(
                    seq,
                    format!("it differs from {name}: the chain was rewritten at or before it"),
                );
            }
            (self.head, self.events) = (head, self.events + 1);
            if self.events % 50_000 == 0 {
                progress(Checked {
                    done: self.events,
                    total: self.reader.last - first,
                });
            }
        }

        let end = self.head.seq;
        // The newest signature covers the whole chain before it.
        if newest
            .is_some_and(|(head, signature)| !store.is_signed(&self.key, &head, false, &signature))
        {
            return fault(self.signed, "its checkpoint is not signed with the key");
        }
        let beyond = next
            .map(|(head, _)| (head, "a checkpoint"))
            .into_iter()
            .chain(self.witnesses.iter().cloned());
        match beyond
            .into_iter()
            .find(|(head, _)| head.seq > end && head.seq <= last)
        {
            Some((head, name)) => fault(
                end + 1,
                format!("the tail was cut: {name} is at event {}", head.seq),
            ),
            None => Ok(None),
        }
    }
}
