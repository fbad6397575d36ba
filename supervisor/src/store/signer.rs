//! The key that signs the trail's head, and the copy of the last head that is kept beside it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use pinfold_policy::OsText;
use rusqlite::{Connection, OptionalExtension};

use super::Store;
use super::event::{self, Head, Row};

const KEY_FILE: &str = "signing.key";
const HEAD_FILE: &str = "head";

pub(super) fn make_key(folder: &Path) -> io::Result<()> {
    let path = folder.join(KEY_FILE);
    if path.exists() {
        return Ok(());
    }
    let mut seed = [0; 32];
    rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())?;
    create_whole(&path, &seed)
}

/// A crash or a full disk leaves no file, and never part of one. The caller holds the folder's lock.
fn create_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&draft)?;
    file.write_all(bytes).and_then(|()| file.sync_all())?;
    std::fs::rename(draft, path)
}

fn read_head(path: &Path) -> io::Result<Option<Head>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    file.lock_shared()?;
    let head = Head::parse(&io::read_to_string(file.take(4096))?);
    // No event would ever be compared with a head from before the first.
    head.filter(|head| head.seq > 0 || *head == Head::default())
        .map(Some)
        .ok_or_else(|| io::Error::other("it does not hold NUMBER:HASH"))
}

impl Store {
    pub(super) fn signing_key(&self) -> Result<SigningKey> {
        let seed = std::fs::read(self.folder.join(KEY_FILE)).context("reading signing.key")?;
        Ok(SigningKey::from_bytes(
            seed.as_slice()
                .try_into()
                .context("signing.key is damaged")?,
        ))
    }

    /// A base says that all before it may be missing, so a head's signature must not serve as one.
    fn statement(&self, head: &Head, is_base: bool) -> String {
        format!(
            "pinfold {} {} {head}",
            if is_base { "base" } else { "head" },
            self.trail
        )
    }

    pub(super) fn sign(&self, head: &Head, is_base: bool) -> Result<[u8; 64]> {
        Ok(self
            .signing_key()?
            .sign(self.statement(head, is_base).as_bytes())
            .to_bytes())
    }

    pub(super) fn is_signed(
        &self,
        key: &VerifyingKey,
        head: &Head,
        is_base: bool,
        signature: &[u8],
    ) -> bool {
        Signature::from_slice(signature).is_ok_and(|signature| {
            key.verify_strict(self.statement(head, is_base).as_bytes(), &signature)
                .is_ok()
        })
    }

    /// The head outside the database, against which a rewrite of the database alone shows. Nothing
    /// in the database has a say in where it is looked for.
    pub(super) fn kept_head(&self) -> Result<Option<Head>> {
        let path = self.folder.join(HEAD_FILE);
        read_head(&path).with_context(|| {
            format!(
                "the head file {} is damaged, so the trail is neither verified nor signed until it is removed",
                OsText::from(&path)
            )
        })
    }

    pub(super) fn keep_head(&self, head: &Head) -> io::Result<()> {
        let path = self.folder.join(HEAD_FILE);
        let line = format!("{:<90}\n", head.to_string());
        match File::options().write(true).open(&path) {
            Ok(file) => {
                file.lock()?;
                file.write_all_at(line.as_bytes(), 0)
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let turn = File::open(&self.folder)?;
                turn.lock()?;
                create_whole(&path, line.as_bytes())
            }
            Err(error) => Err(error),
        }
    }

    /// The database's head, if the chain leads there from the kept one. Nothing else may be signed.
    pub(super) fn head_to_sign(&self) -> Result<Option<Head>> {
        let Ok(kept) = self.kept_head() else {
            return Ok(None);
        };
        let mut head = kept.unwrap_or_default();
        if let Some((base, signature)) = self.read(base)?.filter(|(base, _)| base.seq >= head.seq) {
            if !self.is_signed(
                &self.signing_key()?.verifying_key(),
                &base,
                true,
                &signature,
            ) {
                return Ok(None);
            }
            head = base;
        }
        let (last, mut line) = (self.read(event::head)?, Vec::new());
        while head.seq < last.seq {
            // A few at a time, as runs wait for this connection.
            let through = last.seq.min(head.seq + 128);
            self.read(|db| {
                let mut events = db.prepare_cached(
                    "SELECT * FROM events WHERE seq > ? AND seq <= ? ORDER BY seq",
                )?;
                let mut events = events.query((head.seq, through))?;
                while let Some(row) = events.next()?.and_then(|row| Row::read(row).ok()) {
                    head = Head {
                        seq: row.seq,
                        hash: row.chain(&self.trail, &head.hash, &mut line),
                    };
                }
                Ok(())
            })?;
            if head.seq != through {
                return Ok(None);
            }
        }
        Ok((head == last).then_some(head))
    }
}

/// A head and its signature, from a row of `checkpoints`.
pub(super) fn signed_head(row: &rusqlite::Row) -> rusqlite::Result<(Head, Vec<u8>)> {
    Ok((Head::read(row)?, row.get(2).unwrap_or_default()))
}

/// Where the chain begins, if it has been pruned. Pruning leaves no checkpoint before that.
pub(super) fn base(db: &Connection) -> rusqlite::Result<Option<(Head, Vec<u8>)>> {
    let select = "SELECT seq, hash, signature FROM (SELECT * FROM checkpoints ORDER BY seq, is_base DESC LIMIT 1) WHERE is_base";
    db.query_row(select, [], signed_head).optional()
}
