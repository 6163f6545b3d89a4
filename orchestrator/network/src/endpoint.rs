//! The one server on a private address that the operator lets sandboxes reach through the gateway.

use std::net::SocketAddrV4;
use std::str::FromStr;

use aenv_egress::Name;

/// `NAME=http://ADDRESS:PORT`, or the same with `https`.
#[derive(Clone, Debug)]
pub struct Endpoint {
    /// What guests call it, on any port, with or without TLS.
    pub(crate) name: Name,
    pub(crate) address: SocketAddrV4,
    /// Whether it speaks TLS, with a certificate for `name`.
    pub(crate) is_tls: bool,
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (name, url) = text.split_once('=')?;
            let (scheme, address) = url.trim().split_once("://")?;
            let is_tls = ["http", "https"].iter().position(|known| scheme.eq_ignore_ascii_case(known))? == 1;
            Some(Endpoint {
                name: Name::parse(name.trim())?,
                address: address.trim_end_matches('/').parse().ok()?,
                is_tls,
            })
        };
        parse().ok_or_else(|| format!("{text:?} is not like model.internal=http://10.0.0.5:8000"))
    }
}
