// Cargo cannot leave out a package's program by target, so this is what a node's programs are elsewhere.
fn main() -> std::process::ExitCode {
    eprintln!("{}: nodes run on Linux, on x86-64", env!("CARGO_BIN_NAME"));
    std::process::ExitCode::FAILURE
}
