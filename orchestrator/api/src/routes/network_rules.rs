//! The network options that the egress gateway carries out: rules, a proxy and a recording.
//!
//! Headers' values and the proxy's password are encrypted here, before anything stores them. No error quotes one.

use std::collections::BTreeMap;

use aenv_catalog::{Keyring, Recordings};
use aenv_network::{Domain, PolicyError, check_header};
use aenv_types::{Proxy, ProxyTls, RecordingMode, RecordingUse, Rule};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::{ApiError, ApiResult};

/// Of all of a sandbox's rules, which go into each of its records.
const MAX_RULES: usize = 1024;
const MAX_RULES_BYTES: usize = 64 << 10;
const MAX_AUTHORITIES_BYTES: usize = 8192;

pub type Rules = BTreeMap<String, Vec<NetworkRule>>;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct NetworkRule {
    #[serde(skip_serializing_if = "Option::is_none")]
    transform: Option<NetworkTransform>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct NetworkTransform {
    /// Each replaces the request's own. A value may hold `${e2b.secrets.NAME}`.
    headers: Option<BTreeMap<String, String>>,
}

pub fn sealed(rules: Rules, keyring: &Keyring) -> ApiResult<BTreeMap<String, Vec<Rule>>> {
    let headers_of =
        |rule: NetworkRule| rule.transform.and_then(|transform| transform.headers).unwrap_or_default();
    let (mut sealed, mut count, mut bytes) = (BTreeMap::new(), 0, 0);
    for (key, rules) in rules {
        let domain = Domain::parse(&key)
            .ok_or_else(|| ApiError::invalid(PolicyError::BadRuleDomain(key).to_string()))?;
        // By their names, whether a header has a random placeholder.
        let (mut own, mut seen) = (Vec::new(), BTreeMap::new());
        for headers in rules.into_iter().map(headers_of) {
            count += headers.len().max(1);
            bytes += headers.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
            if count > MAX_RULES || bytes > MAX_RULES_BYTES {
                let limits =
                    format!("rules set at most {MAX_RULES} headers, of {} KiB in all", MAX_RULES_BYTES >> 10);
                return Err(ApiError::invalid(limits));
            }
            let mut rule = Rule::default();
            for (name, value) in &headers {
                let (name, value) = (name.trim(), value.trim_start_matches('\u{feff}').trim());
                let is_random = check_header(name, value)?;
                if seen
                    .insert(name.to_ascii_lowercase(), is_random)
                    .is_some_and(|earlier| earlier || is_random)
                {
                    let why = format!(
                        "the header {name} has a randomized placeholder, so {domain} may set it only once"
                    );
                    return Err(ApiError::invalid(why));
                }
                rule.headers.insert(name.to_owned(), keyring.seal(value)?);
            }
            own.push(rule);
        }
        if sealed.insert(domain.to_string(), own).is_some() {
            return Err(ApiError::invalid(format!("rules has {domain} twice")));
        }
    }
    Ok(sealed)
}

/// Without the headers that hold a random placeholder, which is a credential.
pub fn shown(rules: &BTreeMap<String, Vec<Rule>>, keyring: &Keyring) -> Rules {
    let rule = |rule: &Rule| {
        let opened =
            rule.headers.iter().filter_map(|(name, value)| Some((name.clone(), keyring.open(value).ok()?)));
        let headers =
            Some(opened.filter(|(name, value)| matches!(check_header(name, value), Ok(false))).collect());
        NetworkRule { transform: (!rule.headers.is_empty()).then_some(NetworkTransform { headers }) }
    };
    rules.iter().map(|(domain, rules)| (domain.clone(), rules.iter().map(rule).collect())).collect()
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct EgressProxy {
    /// Its host and port.
    #[serde(default)]
    address: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    username: Option<String>,
    /// It is never shown again.
    #[serde(skip_serializing_if = "Option::is_none")]
    password: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tls: Option<EgressProxyTls>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct EgressProxyTls {
    /// Whether the proxy speaks TLS.
    enabled: bool,
    /// The name in its certificate, if that is not its host.
    #[serde(skip_serializing_if = "Option::is_none")]
    server_name: Option<String>,
    /// As PEM, the authorities that replace the system's. It is never shown again.
    #[serde(skip_serializing_if = "Option::is_none")]
    ca_cert: Option<String>,
}

impl EgressProxy {
    /// An empty object means no proxy.
    pub fn sealed(self, keyring: &Keyring) -> ApiResult<Option<Box<Proxy>>> {
        let invalid = |why: &str| ApiError::invalid(PolicyError::BadProxy(why.into()).to_string());
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let account = match (given(self.username), given(self.password)) {
            (None, None) => None,
            (Some(user), Some(password)) if user.len().max(password.len()) <= 255 => {
                Some((user, keyring.seal(&password)?))
            }
            _ => return Err(invalid("username and password go together, and have at most 255 bytes each")),
        };
        let mut tls = None;
        if let Some(EgressProxyTls { enabled, server_name, ca_cert }) = self.tls {
            let (server_name, authorities) =
                (given(server_name.map(|name| name.trim().into())), given(ca_cert));
            if !enabled && (server_name.is_some() || authorities.is_some()) {
                return Err(invalid("tls.serverName and tls.caCert need tls.enabled"));
            }
            if authorities.as_ref().is_some_and(|pem| pem.len() > MAX_AUTHORITIES_BYTES) {
                return Err(invalid(&format!("tls.caCert has at most {MAX_AUTHORITIES_BYTES} bytes")));
            }
            tls = enabled.then_some(ProxyTls { server_name, authorities });
        }
        let is_empty = self.address.is_empty() && account.is_none() && tls.is_none();
        Ok((!is_empty).then(|| Box::new(Proxy { address: self.address.trim().into(), account, tls })))
    }

    pub fn shown(proxy: &Proxy) -> EgressProxy {
        let tls = |tls: &ProxyTls| EgressProxyTls {
            enabled: true,
            server_name: tls.server_name.clone(),
            ca_cert: None,
        };
        let username = proxy.account.as_ref().map(|(user, _)| user.clone());
        EgressProxy {
            address: proxy.address.clone(),
            username,
            password: None,
            tls: proxy.tls.as_ref().map(tls),
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RecordingChoice {
    /// Letters, digits, `-`, `_` and `.`.
    name: String,
    /// `record` or `replay`.
    mode: String,
}

impl RecordingChoice {
    pub fn checked(self) -> ApiResult<RecordingUse> {
        let mode = match self.mode.trim().to_ascii_lowercase().as_str() {
            "record" => RecordingMode::Record,
            "replay" => RecordingMode::Replay,
            _ => return Err(ApiError::invalid("a recording's mode is record or replay")),
        };
        Ok(RecordingUse { name: Recordings::name(&self.name)?, mode })
    }

    pub fn shown(recording: &RecordingUse) -> RecordingChoice {
        let mode = if recording.mode == RecordingMode::Record { "record" } else { "replay" };
        RecordingChoice { name: recording.name.clone(), mode: mode.into() }
    }
}
