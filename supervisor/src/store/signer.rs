//! The key that signs the trail's head, and the copy of the last head that is kept beside it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};

use super::Store;
use super::event::Head;

const KEY_FILE: &str = "signing.key";

pub(super) fn make_key(folder: &Path) -> io::Result<()> {
    let (path, draft) = (folder.join(KEY_FILE), folder.join("signing.new"));
    if path.exists() {
        return Ok(());
    }
    let mut seed = [0; 32];
    rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())?;
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(&seed).and_then(|()| file.sync_all())?;
    std::fs::rename(draft, path)
}

impl Store {
    pub(super) fn signing_key(&self) -> Result<SigningKey> {
        let seed = std::fs::read(self.folder.join(KEY_FILE)).context("reading signing.key")?;
        Ok(SigningKey::from_bytes(seed.as_slice().try_into().context("signing.key is damaged")?))
    }

    /// A base says that all before it may be missing, so a head's signature must not serve as one.
    fn statement(&self, head: &Head, is_base: bool) -> String {
        format!("pinfold {} {} {head}", if is_base { "base" } else { "head" }, self.trail)
    }

    pub(super) fn sign(&self, head: &Head, is_base: bool) -> Result<[u8; 64]> {
        Ok(self.signing_key()?.sign(self.statement(head, is_base).as_bytes()).to_bytes())
    }

    pub(super) fn is_signed(
        &self,
        key: &VerifyingKey,
        head: &Head,
        is_base: bool,
        signature: &[u8],
    ) -> bool {
        Signature::from_slice(signature).is_ok_and(|signature| {
            key.verify_strict(self.statement(head, is_base).as_bytes(), &signature).is_ok()
        })
    }

    fn head_file(&self) -> PathBuf {
        self.folder.join(format!("head-{}", self.trail))
    }

    /// The head outside the database, against which a rewrite of the database alone shows.
    pub(super) fn kept_head(&self) -> Option<Head> {
        let file = File::open(self.head_file()).ok()?;
        file.lock_shared().ok()?;
        Head::parse(&io::read_to_string(&file).ok()?)
    }

    pub(super) fn keep_head(&self, head: &Head) -> io::Result<()> {
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(self.head_file())?;
        file.lock()?;
        file.write_all_at(format!("{:<90}\n", head.to_string()).as_bytes(), 0)
    }
}
