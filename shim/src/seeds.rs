//! Starts presets' state folders off with the host's settings and logins.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use pinfold_policy::OsText;

pub fn sow(seeds: &[(OsText, Vec<OsText>)]) -> Result<()> {
    for (folder, sources) in seeds {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .with_context(|| format!("making {folder}"))?;
        for source in sources {
            let target = folder.join(source.file_name().unwrap_or_default());
            refresh(source, &target).with_context(|| format!("copying {source} to {folder}"))?;
        }
    }
    Ok(())
}

fn refresh(source: &Path, target: &Path) -> io::Result<()> {
    let open = |path, options: &mut fs::OpenOptions, more| {
        options.custom_flags(libc::O_NONBLOCK | more).open(path)
    };
    // What is missing or hidden is left out.
    let Ok(mut from) = open(source, File::options().read(true), 0) else {
        return Ok(());
    };
    let theirs = from.metadata()?;
    match target.symlink_metadata() {
        Err(_) if theirs.is_dir() => symlink(source, target),
        Ok(ours) if !ours.is_file() || ours.modified()? >= theirs.modified()? => Ok(()),
        _ if !theirs.is_file() => Ok(()),
        _ => {
            // A tool in another cell can put a link there at any time.
            let mut to = open(
                target,
                File::options()
                    .write(true)
                    .create(true)
                    .truncate(true)
                    .mode(0o600),
                libc::O_NOFOLLOW,
            )?;
            io::copy(&mut from, &mut to).map(drop)
        }
    }
}
