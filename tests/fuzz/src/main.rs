//! Writes the seeds into a folder, as libFuzzer's corpus.

fn main() -> std::io::Result<()> {
    let folder = std::path::PathBuf::from(std::env::args_os().nth(1).unwrap_or_default());
    std::fs::create_dir_all(&folder)?;
    let write = |(index, seed)| std::fs::write(folder.join(format!("seed-{index}")), seed);
    pinfold_fuzz::seeds()
        .into_iter()
        .enumerate()
        .try_for_each(write)
}
