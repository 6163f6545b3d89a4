//! One real gateway and a real etcd, over simulated nodes. All share this machine with their clients.

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use aenv_baremetal::built_binary;
use aenv_cluster::{ClusterSecret, Etcd, EtcdConfig};
use aenv_test_support::etcd::Server;
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use http_body_util::Full;
use serde_json::Value;

use super::simulated::Simulated;
use crate::http::Client;

const SECRET: &str = "known only to this benchmark's own processes";
const KEY: &str = "e2b_0000000000000000000000000000000000000000";
const CLIENTS: usize = 64;
const TICKS_A_SECOND: f64 = 100.0;

pub struct Figures {
    pub placements_a_second: f64,
    /// A request to a sandbox, through the gateway and back, one at a time.
    pub routing_ms: Vec<f64>,
    pub listing_ms: Vec<f64>,
    /// With an ownership record for every sandbox.
    pub memory_mib: f64,
    pub idle_percent: f64,
    /// For each sandbox that is created and killed.
    pub plain_writes: f64,
    /// For each that is also paused, stored and resumed.
    pub stored_writes: f64,
    pub stored_cycles_a_second: f64,
}

struct Gateway(Child, u16);

impl Drop for Gateway {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Gateway {
    async fn start(etcd: &str) -> Result<Gateway> {
        let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let mut command = Command::new(built_binary("aenv-server")?);
        command.args([
            "gateway",
            "--etcd",
            etcd,
            "--log-level",
            "warn",
            "--listen",
            &format!("127.0.0.1:{port}"),
        ]);
        let mut gateway =
            Gateway(command.env("AENV_CLUSTER_SECRET", SECRET).env("AENV_API_KEY", KEY).spawn()?, port);
        while async { call(&mut gateway.client().await?, "GET", "/health", None).await }.await.is_err() {
            ensure!(gateway.0.try_wait()?.is_none(), "the gateway has ended");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(gateway)
    }

    async fn client(&self) -> Result<Client> {
        let stream = tokio::net::TcpStream::connect(("127.0.0.1", self.1)).await?;
        stream.set_nodelay(true)?;
        Client::over(stream).await
    }

    /// Does `work` for each item, with many clients at once, and gives the results.
    async fn each<T>(
        &self,
        items: &[String],
        work: impl AsyncFn(&mut Client, &str) -> Result<T>,
    ) -> Result<Vec<T>> {
        let share = async |items: &[String]| {
            let (mut client, mut results) = (self.client().await?, Vec::new());
            for item in items {
                results.push(work(&mut client, item).await?);
            }
            anyhow::Ok(results)
        };
        Ok(try_join_all(items.chunks(items.len().div_ceil(CLIENTS)).map(share))
            .await?
            .into_iter()
            .flatten()
            .collect())
    }

    fn cpu_seconds(&self) -> Result<f64> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0.id()))?;
        Ok(stat.split(' ').skip(13).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_A_SECOND)
    }

    fn memory_mib(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let kib = status.split_whitespace().skip_while(|word| *word != "VmRSS:").nth(1);
        Ok(kib.context("the gateway has no size")?.parse::<f64>()? / 1024.0)
    }
}

async fn call(client: &mut Client, method: &str, path: &str, sandbox: Option<&str>) -> Result<Bytes> {
    let mut request = hyper::Request::builder().method(method).uri(path).header("x-api-key", KEY);
    if let Some(id) = sandbox {
        request = request.header("e2b-sandbox-id", id);
    }
    client
        .send(request.body(Full::from(if method == "POST" { r#"{"templateID": "base"}"# } else { "" }))?)
        .await
}

async fn create(client: &mut Client, _: &str) -> Result<String> {
    let sandbox: Value = serde_json::from_slice(&call(client, "POST", "/v2/sandboxes", None).await?)?;
    Ok(sandbox["sandboxID"].as_str().context("a sandbox has no ID")?.to_owned())
}

async fn kill(client: &mut Client, id: &str) -> Result<Bytes> {
    call(client, "DELETE", &format!("/sandboxes/{id}"), None).await
}

async fn milliseconds(request: impl Future<Output = Result<Bytes>>) -> Result<f64> {
    let began = Instant::now();
    request.await.map(|_| began.elapsed().as_secs_f64() * 1000.0)
}

pub fn run(nodes: usize, sandboxes: usize) -> Result<Figures> {
    aenv_common::raise_open_files_limit()?;
    let server = Server::start()?;
    // One thread for all nodes and clients, which leaves the gateway a core.
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(measure(&server, nodes, sandboxes))
}

async fn measure(server: &Server, count: usize, sandboxes: usize) -> Result<Figures> {
    let config =
        EtcdConfig { endpoints: vec![server.url.clone()], cluster: "local".into(), ..EtcdConfig::default() };
    let (etcd, secret, mut nodes) = (Etcd::new(config.clone())?, ClusterSecret::new(SECRET)?, Vec::new());
    for number in 0..count {
        nodes.push(
            Simulated::start(number, sandboxes / count * 11 / 10, Etcd::new(config.clone())?, &secret)
                .await?,
        );
    }
    let gateway = Gateway::start(&server.url).await?;
    let revision = async || anyhow::Ok(etcd.list("none/").await?.1 as f64);

    let (began, busy) = (Instant::now(), gateway.cpu_seconds()?);
    let mut ids = gateway.each(&vec![String::new(); sandboxes], create).await?;
    let placements_a_second = sandboxes as f64 / began.elapsed().as_secs_f64();
    let each_us = (gateway.cpu_seconds()? - busy) * 1e6 / sandboxes as f64;
    eprintln!("{count} simulated nodes: a placement takes {each_us:.0} µs of the gateway's processor time");

    // A twentieth more come and go, in each way.
    let (extra, before) = (vec![String::new(); sandboxes / 20], revision().await?);
    gateway.each(&gateway.each(&extra, create).await?, kill).await?;
    let (plain, began) = (revision().await?, Instant::now());
    let cycle = async |client: &mut Client, _: &str| {
        let id = create(client, "").await?;
        for step in ["pause", "connect"] {
            call(client, "POST", &format!("/sandboxes/{id}/{step}"), None).await?;
        }
        kill(client, &id).await
    };
    gateway.each(&extra, cycle).await?;
    let (stored_cycles_a_second, stored) =
        (extra.len() as f64 / began.elapsed().as_secs_f64(), revision().await?);

    for node in &nodes {
        node.record_ownership().await?;
    }
    tokio::time::sleep(Duration::from_secs(5)).await;
    let (memory_mib, busy) = (gateway.memory_mib()?, gateway.cpu_seconds()?);
    tokio::time::sleep(Duration::from_secs(10)).await;
    let idle_percent = (gateway.cpu_seconds()? - busy) * 10.0;

    let (mut client, mut routing_ms, mut listing_ms) = (gateway.client().await?, Vec::new(), Vec::new());
    ids.sort();
    for id in ids.iter().take(5000) {
        routing_ms.push(milliseconds(call(&mut client, "GET", "/health", Some(id))).await?);
    }
    for _ in 0..9 {
        listing_ms.push(milliseconds(call(&mut client, "GET", "/v2/sandboxes", None)).await?);
    }
    let [plain_writes, stored_writes] =
        [plain - before, stored - plain].map(|writes| writes / extra.len() as f64);
    Ok(Figures {
        placements_a_second,
        routing_ms,
        listing_ms,
        memory_mib,
        idle_percent,
        plain_writes,
        stored_writes,
        stored_cycles_a_second,
    })
}
