//! What the gateway and `aenv-server` say to each other. Both ends are one build, so nothing here is versioned.
//!
//! The types that may hold a secret have no `Debug`.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The first message to a new gateway. Each later one brings a guest's connection and its line.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    /// The cache's directory, which becomes the gateway's root.
    pub dir: PathBuf,
    /// The most that the cache takes.
    pub cache_bytes: u64,
    /// The room on the disk that neither the cache nor a recording may take.
    pub keep_free_bytes: u64,
    /// Authorities that are trusted besides the system's, as PEM.
    pub extra_roots: String,
    /// How long a server may take to begin its answer.
    pub timeout: Duration,
}

/// What a connection begins with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    /// A TLS handshake that may be followed by HTTP.
    Https,
    /// A request in plain HTTP/1.
    Http,
    /// Anything else, which can only be relayed.
    Other,
}

/// What the gateway asks. Each call is answered before the next is sent; any may get [`Answer::Refused`] or
/// [`Answer::Failed`].
#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Says what the guest has asked for, once. Answered by [`Answer::Relay`] or [`Answer::Serve`].
    Open {
        /// The name in its first bytes.
        host: Option<String>,
        /// What those bytes are.
        protocol: Protocol,
    },
    /// Asks for a connection to the host, or before [`Call::Open`] to the address that the guest dialled.
    Dial,
    /// Asks whether a request may go on, and with which headers.
    Begin {
        /// Its method.
        method: String,
        /// Its path, without the query.
        path: String,
    },
    /// Says how a request ended. It gets no answer.
    End(Outcome),
    /// Says that the guest turned the certificate down. It gets no answer.
    Distrusted {
        /// False if it only hung up, as a client also does with a connection that it turns out not to need.
        is_certain: bool,
    },
    /// Asks for an empty file.
    Spool,
    /// Adds an exchange to the recording. Its body comes as a file.
    Record {
        /// What identifies the request.
        key: String,
        /// What was asked and answered.
        exchange: Exchange,
    },
    /// Asks for the recorded exchange with this key.
    Replay(String),
}

impl Call {
    /// Whether its sender waits for an [`Answer`].
    pub fn is_answered(&self) -> bool {
        !matches!(self, Call::End(_) | Call::Distrusted { .. })
    }
}

/// What `aenv-server` answers.
#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// The bytes are to pass unread.
    Relay {
        /// Whether they go to the address that the guest dialled.
        is_as_dialled: bool,
    },
    /// The gateway is to speak HTTP with the guest.
    Serve(Box<Service>),
    /// Comes with the connection.
    Dialled(Box<Route>),
    /// The request may go on.
    Begun(Grant),
    /// Comes with the file.
    Spooled,
    /// The exchange is stored.
    Recorded,
    /// Comes with the body as a file, unless the request was not recorded.
    Replayed(Option<Box<Exchange>>),
    /// It is not allowed.
    Refused(String),
    /// It is allowed, but did not work.
    Failed(String),
}

/// How a connection's requests are served.
#[derive(Serialize, Deserialize)]
pub struct Service {
    /// The only host that they may name: a name or an address.
    pub host: String,
    /// What the gateway shows to a guest that speaks TLS.
    pub identity: Option<Identity>,
    /// Where the answers come from.
    pub mode: Mode,
    /// Whether the package cache may give and keep them.
    pub is_cached: bool,
    /// The same for all of one guest's connections.
    pub guest: u64,
}

/// A certificate and its private key, as PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    /// Signed by the node's authority.
    pub certificate: String,
    /// In PKCS #8.
    pub key: String,
}

/// Where answers come from.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// The server.
    Live,
    /// The server, and they are kept.
    Record,
    /// The recording with this name.
    Replay(String),
}

/// What must be done on a new connection before it carries the guest's bytes or requests.
#[derive(Serialize, Deserialize)]
pub struct Route {
    /// Present if the connection leads to a proxy.
    pub tunnel: Option<Tunnel>,
    /// Whether requests go in TLS.
    pub is_tls: bool,
}

/// The way through a SOCKS5 proxy.
#[derive(Serialize, Deserialize)]
pub struct Tunnel {
    /// The name or address that the proxy is to connect to, and the port.
    pub target: (String, u16),
    /// A user's name and password.
    pub account: Option<(String, String)>,
    /// If it speaks TLS: the name in its certificate, and as PEM the authorities that replace the system's.
    pub tls: Option<(String, Option<String>)>,
}

/// Leave for one request.
#[derive(Serialize, Deserialize)]
pub struct Grant {
    /// For its [`Outcome`].
    pub id: u64,
    /// The headers that the sandbox's rules set, in order.
    pub headers: Vec<Injection>,
    /// The secrets in those, which no recording may hold.
    pub secrets: Vec<String>,
}

/// A header that a rule sets.
#[derive(Serialize, Deserialize)]
pub struct Injection {
    /// Its name.
    pub name: String,
    /// Its value, with the secrets filled in.
    pub value: String,
    /// If present, it replaces only this very value, and any other is removed.
    pub replaces: Option<String>,
}

/// How a request ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// That of its [`Grant`].
    pub id: u64,
    /// The status that the guest got, if it got any.
    pub status: Option<u16>,
    /// Who answered, unless the gateway refused.
    pub source: Option<Source>,
    /// The bytes of the answer's body that were passed on.
    pub bytes: u64,
    /// What went wrong.
    pub error: Option<String>,
}

impl Outcome {
    /// That of a request that has got no answer.
    pub fn of(id: u64) -> Outcome {
        Outcome { id, status: None, source: None, bytes: 0, error: None }
    }
}

/// Who answered a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// The host itself.
    Server,
    /// The package cache.
    Cache,
    /// A recording.
    Recording,
}

/// A request and its answer, without credentials.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exchange {
    /// The request's method.
    pub method: String,
    /// Its URL, without the values of the query.
    pub url: String,
    /// The answer's status.
    pub status: u16,
    /// Its headers.
    pub headers: Vec<(String, String)>,
    /// The size of its body.
    pub bytes: u64,
    /// The SHA-256 of its body.
    pub digest: String,
}
