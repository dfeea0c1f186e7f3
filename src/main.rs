//! The `warpring` command.

fn main() -> std::process::ExitCode {
    let program = std::env::current_exe().map_or_else(|_| "warpring".into(), Into::into);
    warpring::cli::run(vec![program], std::env::args_os().skip(1).collect()).into()
}
