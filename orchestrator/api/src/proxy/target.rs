//! Which sandbox and port a request is for, if any.
//!
//! The host name `{port}-{id}.{domain}` counts first, then AgentENV's or E2B's headers. A signed file
//! URL may have neither.

use aenv_types::ID_LEN;
use axum::http::{HeaderMap, Uri};

use super::DAEMON_PORT;
use crate::error::{ApiError, ApiResult};
use crate::extract::authority;

pub(super) const ID_HEADERS: [&str; 2] = ["x-agentenv-sandbox-id", "e2b-sandbox-id"];
pub(super) const PORT_HEADERS: [&str; 2] = ["x-agentenv-target-port", "e2b-sandbox-port"];

/// Where a request goes.
#[derive(Debug, PartialEq)]
pub struct Route {
    /// Absent when only the URL's signature can tell.
    pub sandbox_id: Option<String>,
    /// The guest's port.
    pub port: u16,
    /// The path and query that the guest sees.
    pub(super) uri: Uri,
}

impl Route {
    /// Whether the answer must be in the Connect protocol's terms.
    pub fn is_rpc(&self) -> bool {
        self.port == DAEMON_PORT
            && ["/process.", "/filesystem."].iter().any(|service| self.uri.path().starts_with(service))
    }
}

fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|port| *port != 0 && text.bytes().all(|byte| byte.is_ascii_digit()))
}

fn is_id(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

fn without_port(host: &str) -> &str {
    host.split(':').next().unwrap_or_default().trim_end_matches('.')
}

/// Under an unlisted domain the ID must look like ours, or a node called `1-a.example` would lose its API.
fn by_host(domains: &[String], host: &str) -> Option<(String, u16)> {
    let (label, domain) = without_port(host).split_once('.')?;
    let (port, id) = label.split_once('-')?;
    let is_ours =
        id.len() == ID_LEN || domains.iter().any(|ours| without_port(ours).eq_ignore_ascii_case(domain));
    (is_ours && is_id(id)).then_some((id.to_ascii_lowercase(), parse_port(port)?))
}

fn by_headers(headers: &HeaderMap) -> ApiResult<Option<(String, u16)>> {
    let first = |names: [&str; 2]| {
        names
            .iter()
            .find_map(|name| headers.get(*name))
            .map(|value| value.to_str().unwrap_or_default().trim())
    };
    let Some(id) = first(ID_HEADERS) else { return Ok(None) };
    if !is_id(id) {
        return Err(ApiError::invalid("the sandbox ID header must be letters and digits"));
    }
    let port = first(PORT_HEADERS).map_or(Some(DAEMON_PORT), parse_port);
    let port =
        port.ok_or_else(|| ApiError::invalid("the sandbox port header must be a number from 1 to 65535"))?;
    Ok(Some((id.to_ascii_lowercase(), port)))
}

/// None for a request to the API.
pub fn route(domains: &[String], uri: &Uri, headers: &HeaderMap) -> ApiResult<Option<Route>> {
    let whole = uri.path_and_query().map_or("/", |target| target.as_str());
    let under_proxy =
        whole.strip_prefix("/proxy").filter(|rest| rest.is_empty() || rest.starts_with(['/', '?']));
    let (sandbox_id, port, target) =
        if let Some((id, port)) = authority(uri, headers).and_then(|host| by_host(domains, host)) {
            (Some(id), port, whole)
        } else if let Some((id, port)) = by_headers(headers)? {
            (Some(id), port, under_proxy.unwrap_or(whole))
        } else if uri.path() == "/files" {
            (None, DAEMON_PORT, whole)
        } else if under_proxy.is_some() {
            return Err(ApiError::invalid(
                "/proxy needs the headers X-AgentENV-Sandbox-Id and X-AgentENV-Target-Port",
            ));
        } else {
            return Ok(None);
        };
    let uri = if target.starts_with('/') { target.parse() } else { format!("/{target}").parse() };
    Ok(Some(Route { sandbox_id, port, uri: uri.map_err(|_| ApiError::invalid("the path is not valid"))? }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ID: &str = "abcdefghijkmnpqrstuv";

    fn routed(uri: &str, headers: &[(&'static str, &str)]) -> ApiResult<Option<(String, u16, String)>> {
        let headers =
            headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        let route = route(&["sbx.example:8000".into()], &uri.parse().unwrap(), &headers)?;
        Ok(route.map(|route| (route.sandbox_id.unwrap_or_default(), route.port, route.uri.to_string())))
    }

    fn to(id: &str, port: u16, uri: &str) -> Option<(String, u16, String)> {
        Some((id.into(), port, uri.into()))
    }

    #[test]
    fn the_host_name_wins_and_keeps_the_path() {
        let host = format!("80-{}.localhost.:8000", ID.to_uppercase());
        assert_eq!(
            routed("/proxy/a?b", &[("host", &host), ("e2b-sandbox-id", "x")]).unwrap(),
            to(ID, 80, "/proxy/a?b")
        );
        assert_eq!(routed("https://81-abc.SBX.example/sandboxes", &[]).unwrap(), to("abc", 81, "/sandboxes"));
        assert_eq!(routed("/sandboxes", &[("host", "1-a.example")]).unwrap(), None);
    }

    #[test]
    fn headers_route_any_path_and_lose_the_proxy_prefix() {
        let headers = [("x-agentenv-sandbox-id", "abc"), ("x-agentenv-target-port", "8080")];
        for (asked, seen) in
            [("/proxy", "/"), ("/proxy?a", "/?a"), ("/proxy/a", "/a"), ("/proxyish", "/proxyish")]
        {
            assert_eq!(routed(asked, &headers).unwrap(), to("abc", 8080, seen));
        }
        assert_eq!(routed("/health", &[("e2b-sandbox-id", "abc")]).unwrap(), to("abc", 49983, "/health"));
        assert_eq!(routed("/files?signature=x", &[]).unwrap(), to("", 49983, "/files?signature=x"));
    }

    #[test]
    fn bad_routing_is_refused() {
        for port in ["0", "65536", "+80", "http", ""] {
            assert!(routed("/", &[("e2b-sandbox-id", "abc"), ("e2b-sandbox-port", port)]).is_err(), "{port}");
        }
        assert!(routed("/", &[("e2b-sandbox-id", "../a")]).is_err());
        assert!(routed("/proxy/a", &[]).is_err());
    }

    proptest! {
        #[test]
        fn any_host_and_path_give_a_sound_route(host in "[0-9]{0,6}-?[ -~]{0,30}", path in "/(proxy)?[a-z/?%.]{0,9}") {
            if let Ok(Some((id, port, uri))) = routed(&path, &[("host", &host), ("e2b-sandbox-id", ID)]) {
                prop_assert!(is_id(&id) && port != 0 && uri.starts_with('/'));
            }
        }
    }
}
