fn main() -> std::process::ExitCode {
    flowhub::cli::main()
}
