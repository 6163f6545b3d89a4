//! A client of a node's API, and through its proxy, of sandboxes' daemons.

mod sandbox;
mod api;
mod credentials;
mod guest;
mod http;
mod process;

pub use self::api::{Api, Snapshot};
pub use self::sandbox::Sandbox;
pub use self::credentials::Credentials;
pub use self::guest::{Entry, Guest};
pub use self::http::{Refusal, streamed_body};
pub use self::process::{Event, Events, Invocation, Process, TerminalSize};
