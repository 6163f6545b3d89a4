//! `aenv-vmm`: runs one guest, for the server on standard input or alone from a config file.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::process::ExitCode;

const USAGE: &str = "usage: aenv-vmm                 serve the control socket on standard input
       aenv-vmm --config FILE   boot the guest that FILE describes, with its console on this terminal";

/// The program.
pub fn main() -> ExitCode {
    crate::process::claim_process();
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let outcome = match arguments.as_slice() {
        [] => crate::control::serve(std::io::stdin().as_fd()),
        [flag, path] if flag == "--config" => crate::standalone::run(path.as_ref()),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    if let Err(error) = &outcome {
        eprintln!("aenv-vmm: {error}");
    }
    // The runtime's own way out makes calls that the seccomp lists have no other use for.
    crate::process::exit_now(i32::from(outcome.is_err()))
}
