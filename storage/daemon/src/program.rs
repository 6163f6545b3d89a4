//! The storage process. `aenv-server` starts it; see [`aenv_ublk::process`].

use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use aenv_peers::{Peers, Source};
use aenv_ublk::process::{cache, enable_fetching, run};

const ROSTER_INTERVAL: Duration = Duration::from_secs(1);

static PEERS: LazyLock<Peers> = LazyLock::new(Peers::default);

/// Joining fails while a predecessor still has the port, so it is tried again.
fn follow_roster(store_dir: &Path) {
    let source: Source =
        Arc::new(|layer, range| cache()?.read_raw(layer, range).map_err(std::io::Error::other));
    let (mut applied, mut has_complained) = (None, false);
    loop {
        if let Some(roster) = crate::load_roster(store_dir).ok().filter(|roster| *roster != applied) {
            match PEERS.update(roster.clone(), &source) {
                Ok(()) => applied = roster,
                Err(_) if std::mem::replace(&mut has_complained, true) => {}
                Err(error) => eprintln!("aenv-storage: cannot meet peers yet: {error}"),
            }
        }
        std::thread::sleep(ROSTER_INTERVAL);
    }
}

/// The program.
pub fn main() -> ExitCode {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let [dir] = args.as_slice() else {
        eprintln!("aenv-storage is run by aenv-server, as: aenv-storage DIR");
        return ExitCode::from(2);
    };
    enable_fetching(Path::new(dir), |location, dir| {
        Ok(PEERS.before(crate::origins(crate::repository(location)?, dir.join(".."))))
    });
    let store_dir = Path::new(dir).join("..");
    if crate::load_roster(&store_dir).is_ok_and(|roster| roster.is_some()) {
        std::thread::spawn(move || follow_roster(&store_dir));
    }
    match run(Path::new(dir)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("aenv-storage: {error}");
            ExitCode::FAILURE
        }
    }
}
