//! The storage process. `aenv-server` starts it; see [`aenv_ublk::process`].

use std::path::Path;
use std::process::ExitCode;

use aenv_ublk::process::{enable_fetching, run};

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let [dir] = args.as_slice() else {
        eprintln!("aenv-storage is run by aenv-server, as: aenv-storage DIR");
        return ExitCode::from(2);
    };
    enable_fetching(Path::new(dir), |location, dir| {
        Ok(aenv_storage::origins(aenv_storage::repository(location)?, dir.join("..")))
    });
    match run(Path::new(dir)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("aenv-storage: {error}");
            ExitCode::FAILURE
        }
    }
}
