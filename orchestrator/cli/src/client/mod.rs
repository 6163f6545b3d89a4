//! A client of a node's API, and through its proxy, of sandboxes' daemons.

mod api;
mod credentials;
mod guest;
mod http;
mod process;
mod sandbox;

pub use self::api::{Api, Snapshot};
pub use self::credentials::Credentials;
pub use self::guest::{Entry, Guest};
pub use self::http::{Body, Reader, Refusal, reader, segment, streamed_body, when_there_is_room, whole_body};
pub use self::process::{Event, Events, Invocation, Process, TerminalSize};
pub use self::sandbox::Sandbox;
