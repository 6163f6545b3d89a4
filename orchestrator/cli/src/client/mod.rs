//! A client of a node's API, and through its proxy, of sandboxes' daemons.

mod api;
mod credentials;
mod guest;
mod http;
mod process;
mod sandbox;

pub use self::api::{Api, Snapshot};
pub use self::credentials::Credentials;
pub use self::guest::Guest;
pub use self::http::{Reader, Refusal, segment, streamed_body};
pub use self::process::{Event, Events, Invocation, Process, TerminalSize};
pub use self::sandbox::Sandbox;
