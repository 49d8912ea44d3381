fn main() -> std::process::ExitCode {
    flowhub_loadgen::cli::main()
}
