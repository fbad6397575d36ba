fn main() -> std::process::ExitCode {
    pinfold_command::main()
}
