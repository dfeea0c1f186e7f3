//! The `warpring` command.

fn main() -> std::process::ExitCode {
    warpring::cli::main()
}
