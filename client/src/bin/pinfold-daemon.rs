//! The same program, linked to load at a random address. The package's service runs it.

fn main() -> std::process::ExitCode {
    pinfold_command::main().into()
}
