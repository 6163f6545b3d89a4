//! What the server reads from a guest's daemon.
#![no_main]

use aenv_sandbox::fuzz::{COMMANDS, CONTROL, METRICS};

aenv_fuzz::target!(CONTROL, COMMANDS, METRICS, aenv_api::fuzz::STREAMS);
