//! What a guest is booted for. The server says it on the kernel's command line, which the kernel hands to
//! the daemon as a variable.

use serde::{Deserialize, Serialize};

const VARIABLE: &str = "AENV_BOOT";
const BUILD: &str = "build";
const SYSTEMD: &str = "systemd";
const MAX_PATH_BYTES: usize = 255;

/// Where an image has systemd.
pub const SYSTEMD_PATHS: [&str; 2] = ["/usr/lib/systemd/systemd", "/lib/systemd/systemd"];

/// What a guest is booted for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// A sandbox or a template, with the daemon as PID 1.
    #[default]
    Sandbox,
    /// The same, with the image's own init as PID 1.
    Init(InitProgram),
    /// A build's steps. All that they write stays on the disk, and the boot adds as little as it can.
    Build,
}

impl Mode {
    /// The word for the kernel's command line.
    pub fn kernel_argument(&self) -> String {
        match self {
            Self::Sandbox => String::new(),
            Self::Init(InitProgram(name)) => format!("{VARIABLE}={name}"),
            Self::Build => format!("{VARIABLE}={BUILD}"),
        }
    }

    /// What the kernel has handed to this process.
    pub fn of_this_boot() -> Self {
        match std::env::var(VARIABLE) {
            Ok(value) if value == BUILD => Self::Build,
            Ok(value) => value.try_into().map_or(Self::Sandbox, Self::Init),
            Err(_) => Self::Sandbox,
        }
    }
}

/// An image's init: `systemd`, or the path of a program. It is one plain word on the kernel's command line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct InitProgram(String);

impl InitProgram {
    /// Its path, unless systemd is to be looked for.
    pub fn path(&self) -> Option<&str> {
        (self.0 != SYSTEMD).then_some(&self.0)
    }
}

impl TryFrom<String> for InitProgram {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let name = name.trim();
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._+-".contains(&byte));
        if name.eq_ignore_ascii_case(SYSTEMD) {
            Ok(Self(SYSTEMD.into()))
        } else if name.starts_with('/') && is_plain && name.len() <= MAX_PATH_BYTES {
            Ok(Self(name.into()))
        } else {
            Err(format!(
                "an init is \"systemd\", or an absolute path of up to {MAX_PATH_BYTES} letters, digits and \"/._+-\"; not {name:.300?}"
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_init_cannot_add_to_the_kernels_arguments() {
        let argument = |name: &str| {
            InitProgram::try_from(name.to_owned()).map(|init| Mode::Init(init).kernel_argument())
        };
        assert_eq!(argument(" Systemd\n").unwrap(), "AENV_BOOT=systemd");
        assert_eq!(argument("/sbin/init").unwrap(), "AENV_BOOT=/sbin/init");
        for name in ["", "build", "init", "/sbin/init quiet", "/a\"b", "/a=b", &"/a".repeat(200)] {
            assert!(argument(name).is_err(), "{name}");
        }
    }
}
