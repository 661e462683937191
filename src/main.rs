fn main() -> std::process::ExitCode {
    firstseen::internals::cli::main()
}
