//! The egress gateway: the process that reads what guests send out.
//!
//! ```text
//! guest ══ connection ══ gateway ══ connection ══ a server on the internet
//!                           │
//!                  a line for each connection
//!                           │
//!                      aenv-server: policy, dialling, secrets, recordings
//! ```
//!
//! The gateway has no privileges, no network of its own, and no files but its cache. `aenv-server` hands it a guest's
//! connection, and it must ask for all else over that connection's [`Line`]. The first question names the host, and
//! every later answer is for that host alone. Closing the line ends the connection.
//!
//! The gateway keeps nothing about a sandbox between connections, so it can be started again at any time.

mod authority;
mod body;
mod broker;
mod cache;
mod connection;
mod exchange;
mod failure;
#[cfg(test)]
mod fuzz;
mod headers;
mod launcher;
mod line;
mod name;
mod process;
pub mod protocol;
mod recording;
mod sniff;
mod tls;
mod upstream;

pub use authority::{Authority, AuthorityPem};
pub use headers::{is_settable, strip_hop_by_hop};
pub use launcher::Launcher;
pub use line::Line;
pub use name::Name;
pub use process::main;
pub use tls::{TlsError, parse_roots, system_roots_pem};
