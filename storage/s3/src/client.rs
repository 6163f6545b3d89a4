//! A bucket's URL, and the SDK's client for it.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aws_config::BehaviorVersion;
use aws_sdk_s3::Client;
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::{
    Builder, Credentials, Region, RequestChecksumCalculation, ResponseChecksumValidation,
    StalledStreamProtectionConfig,
};
use aws_smithy_http_client::tls::Provider;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_runtime_api::client::dns::{DnsFuture, ResolveDns};
use tokio::runtime::Runtime;
use tokio::sync::OnceCell;

const TIMEOUT: Duration = Duration::from_secs(20);
/// A transfer that is slower than this is given up.
const SLOWEST_BYTES_PER_SECOND: u64 = 256 << 10;

static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).thread_name("s3").enable_all().build()
});

/// The kind of error by which a server refuses a bucket's name in the path. The next call puts it in the host.
pub(crate) const WRONG_ADDRESSING: ErrorKind = ErrorKind::AddrNotAvailable;

#[derive(Clone, Debug)]
struct FixedAddress(IpAddr);

impl ResolveDns for FixedAddress {
    fn resolve_dns<'a>(&'a self, _: &'a str) -> DnsFuture<'a> {
        DnsFuture::ready(Ok(vec![self.0]))
    }
}

/// A prefix in a bucket.
pub struct S3 {
    pub(crate) bucket: String,
    prefix: String,
    endpoint: Option<String>,
    region: Option<String>,
    path_style: Option<bool>,
    /// Set once the server has refused a bucket's name in the path.
    needs_virtual_host: AtomicBool,
    /// False if the operator has said that the server has no conditional writes, and only one node uses it.
    pub(crate) has_conditions: bool,
    pub(crate) are_conditions_proven: AtomicBool,
    /// Where every host name leads.
    address: Option<IpAddr>,
    credentials: Option<Credentials>,
    time_limit: Duration,
    /// Before and after `needs_virtual_host` was set.
    clients: [OnceCell<Client>; 2],
}

impl S3 {
    /// Reads `s3://BUCKET[/PREFIX][?endpoint=URL&region=NAME&path-style=BOOL&conditional-writes=BOOL]`. No request is made.
    /// Credentials, and whatever the URL leaves out, come from where the AWS SDKs look.
    pub fn new(url: &str) -> io::Result<Self> {
        let invalid = |problem: String| io::Error::new(ErrorKind::InvalidInput, problem);
        let (place, query) = url.split_once('?').unwrap_or((url, ""));
        let place = place.split_once("://").map_or("", |(_, place)| place);
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        if bucket.is_empty() || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) {
            return Err(invalid("a bucket's URL is like s3://BUCKET/PREFIX".into()));
        }
        let mut s3 = Self {
            bucket: bucket.into(),
            prefix: prefix.split('/').filter(|part| !part.is_empty()).flat_map(|part| [part, "/"]).collect(),
            endpoint: None,
            region: None,
            path_style: None,
            credentials: None,
            time_limit: TIMEOUT,
            needs_virtual_host: AtomicBool::new(false),
            has_conditions: true,
            are_conditions_proven: AtomicBool::new(false),
            address: None,
            clients: Default::default(),
        };
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            match (name.to_ascii_lowercase().as_str(), value.to_ascii_lowercase().as_str()) {
                ("endpoint", url) if url.starts_with("http://") || url.starts_with("https://") => {
                    s3.endpoint = Some(value.into());
                }
                ("region", _) => s3.region = Some(value.into()),
                ("path-style", flag @ ("true" | "false")) => s3.path_style = Some(flag == "true"),
                ("conditional-writes", flag @ ("true" | "false")) => s3.has_conditions = flag == "true",
                _ => {
                    return Err(invalid(format!(
                        "{name:?} is not one of endpoint=http[s]://HOST, region=NAME, path-style=true|false \
                         and conditional-writes=true|false"
                    )));
                }
            }
        }
        Ok(s3)
    }

    /// The same with this key, and with no setting taken from the host.
    pub fn with_key(self, id: &str, secret: &str) -> Self {
        Self { credentials: Some(Credentials::new(id, secret, None, None, "aenv")), ..self }
    }

    /// The same, giving a call this long beside the time for its bytes.
    pub fn with_time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// The same, with every host name leading to this address.
    pub fn with_address(self, address: IpAddr) -> Self {
        Self { address: Some(address), ..self }
    }

    /// Whether several nodes may write to it.
    pub fn can_be_shared(&self) -> bool {
        self.has_conditions
    }

    pub(crate) fn key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    /// Makes requests that move about `bytes`.
    pub(crate) fn run<T>(
        &self,
        bytes: u64,
        call: impl AsyncFnOnce(&Client) -> io::Result<T>,
    ) -> io::Result<T> {
        let runtime = RUNTIME.as_ref().map_err(|error| io::Error::other(error.to_string()))?;
        let time_limit = self.time_limit + Duration::from_secs(bytes / SLOWEST_BYTES_PER_SECOND);
        let is_virtual = self.needs_virtual_host.load(Ordering::Relaxed);
        let outcome = runtime.block_on(async {
            // The SDK's futures are too large for a small stack.
            let client = self.clients[usize::from(is_virtual)]
                .get_or_init(|| Box::pin(self.connect(is_virtual)))
                .await;
            let silence =
                |_| io::Error::new(ErrorKind::TimedOut, format!("S3 did not answer within {time_limit:?}"));
            tokio::time::timeout(time_limit, Box::pin(call(client))).await.map_err(silence)?
        });
        if outcome.as_ref().is_err_and(|error| error.kind() == WRONG_ADDRESSING) {
            self.needs_virtual_host.store(true, Ordering::Relaxed);
        }
        outcome
    }

    async fn connect(&self, is_virtual: bool) -> Client {
        let http = aws_smithy_http_client::Builder::new().tls_provider(Provider::Rustls(CryptoMode::Ring));
        let http = match self.address {
            Some(address) => http.build_with_resolver(FixedAddress(address)),
            None => http.build_https(),
        };
        let mut region = self.region.clone().map(Region::new);
        let mut has_endpoint = self.endpoint.is_some();
        let mut config = match &self.credentials {
            Some(key) => Builder::new().http_client(http).credentials_provider(key.clone()),
            None => {
                let mut loader = aws_config::defaults(BehaviorVersion::latest()).http_client(http);
                if let Some(region) = &region {
                    loader = loader.region(region.clone());
                }
                let found = loader.load().await;
                region = found.region().cloned();
                has_endpoint |=
                    found.endpoint_url().is_some() || std::env::var_os("AWS_ENDPOINT_URL_S3").is_some();
                Builder::from(&found)
            }
        };
        if let Some(endpoint) = &self.endpoint {
            config = config.endpoint_url(endpoint);
        }
        let config = config
            .behavior_version(BehaviorVersion::latest())
            .region(region.unwrap_or(Region::from_static("us-east-1")))
            .force_path_style(self.path_style.unwrap_or(has_endpoint && !is_virtual))
            .retry_config(
                RetryConfig::standard().with_max_attempts(3).with_initial_backoff(Duration::from_millis(50)),
            )
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            // Many compatible servers know none of the newer checksums, and all that is read is verified.
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
        Client::from_conf(config.build())
    }
}
