//! Which program is PID 1 in a template's sandboxes.

use aenv_guest_protocol::boot::{InitProgram, SYSTEMD_PATHS};
use aenv_types::{GuestSetup, Startup};

use crate::{Result, invalid};

const USUAL_PATHS: [&str; 2] = ["/sbin/init", "/usr/sbin/init"];

/// What a client chose.
#[derive(Clone, Debug, Default)]
pub enum Init {
    /// That of the template that this one is built on, or the one that its start command names.
    #[default]
    Unstated,
    /// The guest daemon.
    None,
    /// The image's own.
    Program(InitProgram),
}

impl Init {
    /// Reads `systemd`, `none` or a path.
    pub fn parse(name: Option<&str>) -> Result<Init> {
        match name.map(str::trim).unwrap_or_default() {
            "" => Ok(Init::Unstated),
            name if name.eq_ignore_ascii_case("none") => Ok(Init::None),
            name => name.to_owned().try_into().map(Init::Program).map_err(invalid),
        }
    }

    /// An init that is the start command, as in `CMD ["/sbin/init"]`, can only run as PID 1.
    pub(crate) fn apply(&self, setup: &mut GuestSetup, startup: &mut Startup) {
        let started = startup.command.as_deref().and_then(init_started_by);
        if started.is_some() {
            startup.command = None;
        }
        setup.init = match self {
            Init::Unstated => started.or(setup.init.take()),
            Init::None => None,
            Init::Program(program) => Some(program.clone()),
        };
    }
}

fn init_started_by(argv: &[String]) -> Option<InitProgram> {
    let program = match argv {
        [_, .., flag, line] if flag == "-c" => line.trim().trim_start_matches("exec "),
        _ => argv.first()?,
    };
    let known = USUAL_PATHS.iter().chain(&SYSTEMD_PATHS).find(|path| **path == program)?;
    known.to_string().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_choice_beats_the_start_command_which_beats_the_parent() {
        for (chosen, command, init, is_still_started) in [
            (None, &["serve"][..], Some("/parent"), true),
            (None, &["/bin/sh", "-c", "/sbin/init && serve"], Some("/parent"), true),
            (None, &["/lib/systemd/systemd", "--system"], Some("/lib/systemd/systemd"), false),
            (None, &["/bin/sh", "-c", "exec /sbin/init"], Some("/sbin/init"), false),
            (Some("/own"), &["/sbin/init"], Some("/own"), false),
            (Some("None"), &["serve"], None, true),
        ] {
            let mut setup = GuestSetup { init: "/parent".to_owned().try_into().ok(), ..Default::default() };
            let command = Some(command.iter().map(ToString::to_string).collect());
            let mut startup = Startup { command, ..Default::default() };
            Init::parse(chosen).unwrap().apply(&mut setup, &mut startup);
            assert_eq!(setup.init.as_ref().and_then(InitProgram::path), init);
            assert_eq!(startup.command.is_some(), is_still_started);
        }
    }
}
