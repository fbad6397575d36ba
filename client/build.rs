//! Links `pinfold` statically where glibc's archive is installed, which nearly halves its start-up.
//!
//! `crt-static` would do that only with flags outside this package, which `cargo install` does not
//! see. So the libraries that rustc names are redirected to their archives, by linker scripts.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let setting = |name| env::var(name).unwrap_or_default();
    let linker = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into());
    let find = |name: &str| {
        let output = Command::new(&linker)
            .arg(format!("-print-file-name={name}"))
            .output()
            .ok()?;
        let path = String::from_utf8(output.stdout).ok()?.trim().to_owned();
        Path::new(&path).is_absolute().then_some(path)
    };
    let is_dynamic = setting("CARGO_CFG_TARGET_ENV") == "gnu"
        && !setting("CARGO_CFG_TARGET_FEATURE").contains("crt-static");
    let found = ["libc.a", "libgcc_eh.a", "libgcc.a", "libm.a", "rcrt1.o"].map(find);
    let (
        true,
        [
            Some(libc),
            Some(unwinder),
            Some(libgcc),
            Some(libm),
            Some(_),
        ],
    ) = (is_dynamic, found)
    else {
        return Ok(());
    };
    let folder = setting("OUT_DIR");
    let group = format!("GROUP(\"{libc}\" \"{unwinder}\" \"{libgcc}\")");
    for (name, script) in [
        ("c", &group),
        ("gcc_s", &group),
        ("m", &format!("INPUT(\"{libm}\")")),
    ] {
        fs::write(format!("{folder}/lib{name}.a"), script)?;
    }
    println!("cargo::rustc-link-arg-bins=-L{folder}");
    // Relocating is a seventh of a warm call, so only the system daemon's code has a random address.
    println!("cargo::rustc-link-arg-bin=pinfold=-static");
    println!("cargo::rustc-link-arg-bin=pinfold=-no-pie");
    println!("cargo::rustc-link-arg-bin=pinfold-daemon=-static-pie");
    Ok(())
}
