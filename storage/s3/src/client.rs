//! A bucket's URL, and the SDK's client for it.

use std::io::{self, ErrorKind};
use std::sync::LazyLock;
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
use tokio::runtime::Runtime;
use tokio::sync::OnceCell;

const PATIENCE: Duration = Duration::from_secs(20);
/// A transfer that is slower than this is given up.
const SLOWEST_BYTES_PER_SECOND: u64 = 256 << 10;

static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).thread_name("s3").enable_all().build()
});

/// A prefix in a bucket.
pub struct S3 {
    pub(crate) bucket: String,
    prefix: String,
    endpoint: Option<String>,
    region: Option<String>,
    path_style: Option<bool>,
    credentials: Option<Credentials>,
    patience: Duration,
    client: OnceCell<Client>,
}

impl S3 {
    /// Reads `s3://BUCKET[/PREFIX][?endpoint=URL&region=NAME&path-style=BOOL]`. No request is made.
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
            patience: PATIENCE,
            client: OnceCell::new(),
        };
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            match (name.to_ascii_lowercase().as_str(), value.to_ascii_lowercase().as_str()) {
                ("endpoint", url) if url.starts_with("http://") || url.starts_with("https://") => {
                    s3.endpoint = Some(value.into());
                }
                ("region", _) => s3.region = Some(value.into()),
                ("path-style", flag @ ("true" | "false")) => s3.path_style = Some(flag == "true"),
                _ => {
                    return Err(invalid(format!(
                        "{name:?} is not one of endpoint=http[s]://HOST, region=NAME and path-style=true|false"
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
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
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
        let patience = self.patience + Duration::from_secs(bytes / SLOWEST_BYTES_PER_SECOND);
        runtime.block_on(async {
            // The SDK's futures are too large for a small stack.
            let client = self.client.get_or_init(|| Box::pin(self.connect())).await;
            let silence =
                |_| io::Error::new(ErrorKind::TimedOut, format!("S3 did not answer within {patience:?}"));
            tokio::time::timeout(patience, Box::pin(call(client))).await.map_err(silence)?
        })
    }

    async fn connect(&self) -> Client {
        let http = aws_smithy_http_client::Builder::new()
            .tls_provider(Provider::Rustls(CryptoMode::Ring))
            .build_https();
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
            .force_path_style(self.path_style.unwrap_or(has_endpoint))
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
