//! A real `aenv-server` whose template `base` is the bare-metal guest. It has the default settings but for that,
//! so each guest gets its jail, its network and its records.

use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use aenv_baremetal::{Command, KERNEL, built_binary};
use anyhow::{Context, Result, ensure};
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HOST};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::http::Client;

/// In the benchmark's own network namespace.
const ADDRESS: &str = "127.0.0.1:8000";
const KEY: &str = "e2b_0000000000000000000000000000000000000000";

pub struct Server {
    process: Child,
    _dir: TempDir,
}

/// One client's connection.
pub struct Api(Client);

/// How long a request took, and what the server says of its stages.
pub struct Timed {
    pub answer: Value,
    pub time: Duration,
    pub stages: String,
}

impl Server {
    pub async fn start(parent: &Path) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("aenv-server-").tempdir_in(parent)?;
        let [kernel, disk] = ["kernel", "disk"].map(|name| dir.path().join(name));
        std::fs::write(&kernel, KERNEL)?;
        let raw = tempfile::tempfile_in(&dir)?;
        raw.set_len(1 << 30)?;
        aenv_overlaybd::import_raw(&raw, &std::fs::File::create_new(&disk)?)?;
        let mut command = std::process::Command::new(built_binary("aenv-server")?);
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("AENV_API_KEY", KEY);
        command.args([
            "--listen",
            ADDRESS,
            "--default-vcpus",
            "1",
            "--default-memory",
            "2G",
            "--log-level",
            "error",
        ]);
        // The guest ignores its initramfs.
        for (flag, path) in [("--kernel", &kernel), ("--initramfs", &kernel), ("--base-disk", &disk)] {
            command.arg(flag).arg(path);
        }
        let process = command.arg("--data-dir").arg(dir.path().join("data")).stdout(Stdio::null()).spawn()?;
        let mut server = Self { process, _dir: dir };
        while async { Api::connect().await?.call("GET", "/health", Value::Null).await }.await.is_err() {
            ensure!(server.process.try_wait()?.is_none(), "the server has ended");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(server)
    }
}

impl Drop for Server {
    /// Killing it would leave its guests running.
    fn drop(&mut self) {
        if let Ok(None) = self.process.try_wait() {
            let _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
            let _ = self.process.wait();
        }
    }
}

impl Api {
    pub async fn connect() -> Result<Self> {
        let stream = TcpStream::connect(ADDRESS).await?;
        stream.set_nodelay(true)?;
        Ok(Self(Client::over(stream).await?))
    }

    pub async fn call(&mut self, method: &str, path: &str, body: Value) -> Result<Timed> {
        let request =
            hyper::Request::builder().method(method).uri(path).header(HOST, ADDRESS).header("x-api-key", KEY);
        let body = if body.is_null() { Full::default() } else { body.to_string().into() };
        let (request, began) = (request.header(CONTENT_TYPE, "application/json").body(body)?, Instant::now());
        let response = self.0.exchange(request).await?;
        let time = began.elapsed();
        let stages =
            response.headers().get("server-timing").map_or(Ok(""), |value| value.to_str())?.to_owned();
        Ok(Timed { answer: serde_json::from_slice(response.body()).unwrap_or_default(), time, stages })
    }

    pub async fn create(&mut self) -> Result<Timed> {
        self.call("POST", "/v2/sandboxes", json!({ "templateID": "base" })).await
    }

    /// A request about the sandbox that a create has answered with.
    pub async fn about(&mut self, sandbox: &Value, method: &str, route: &str, body: Value) -> Result<Timed> {
        self.call(method, &format!("/sandboxes/{}{route}", text(&sandbox["sandboxID"])?), body).await
    }

    /// Has its guest carry out a command, through the proxy, and checks the answer.
    pub async fn expect(&mut self, sandbox: &Value, command: Command, expected: u64) -> Result<()> {
        let request = hyper::Request::get(command.path())
            .header(HOST, ADDRESS)
            .header("e2b-sandbox-id", text(&sandbox["sandboxID"])?)
            .header("x-access-token", text(&sandbox["envdAccessToken"])?);
        let answer: u64 = str::from_utf8(&self.0.send(request.body(Full::default())?).await?)?.parse()?;
        ensure!(answer == expected, "the guest answered {command:?} with {answer}, not {expected}");
        Ok(())
    }
}

fn text(field: &Value) -> Result<&str> {
    field.as_str().context("the answer lacks a field")
}
