//! A real `aenv-server` with the default settings but for its guests, so each gets its jail, its network and its records.

use std::path::{Path, PathBuf};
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

use crate::daemon;
use crate::http::Client;
use crate::vmm::Images;

/// In the benchmark's own network namespace.
pub const ADDRESS: &str = "127.0.0.1:8000";
pub const KEY: &str = "e2b_0000000000000000000000000000000000000000";

pub struct Server {
    process: Child,
    command: std::process::Command,
    dir: TempDir,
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
    /// One whose template `base` is the bare-metal guest.
    pub async fn start(parent: &Path, memory_mib: u64) -> Result<Self> {
        Self::launch(parent, memory_mib, None, std::process::Command::new(built_binary("aenv-server")?)).await
    }

    /// Runs `command` with the server's arguments after its own. With `images`, `base` is Linux.
    pub async fn launch(
        parent: &Path,
        memory_mib: u64,
        images: Option<&Images>,
        mut command: std::process::Command,
    ) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("aenv-server-").tempdir_in(parent)?;
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("AENV_API_KEY", KEY);
        command.args(["--listen", ADDRESS, "--default-vcpus", "1", "--log-level", "error"]);
        command.arg(format!("--default-memory={memory_mib}M")).arg("--data-dir").arg(dir.path().join("data"));
        let files = match images.cloned() {
            Some(Images { kernel, initramfs, modules, base_disk }) => {
                command.arg("--modules").arg(modules);
                [kernel, initramfs, base_disk]
            }
            None => {
                let [kernel, disk] = ["kernel", "disk"].map(|name| dir.path().join(name));
                std::fs::write(&kernel, KERNEL)?;
                let raw = tempfile::tempfile_in(&dir)?;
                raw.set_len(1 << 30)?;
                aenv_overlaybd::import_raw(&raw, &std::fs::File::create_new(&disk)?)?;
                // The guest ignores its initramfs.
                [kernel.clone(), kernel, disk]
            }
        };
        for (flag, path) in ["--kernel", "--initramfs", "--base-disk"].into_iter().zip(files) {
            command.arg(flag).arg(path);
        }
        let mut server = Self { process: command.stdout(Stdio::null()).spawn()?, command, dir };
        server.wait_until_ready().await.map(|()| server)
    }

    async fn wait_until_ready(&mut self) -> Result<()> {
        while async { Api::connect().await?.call("GET", "/health", Value::Null).await }.await.is_err() {
            ensure!(self.process.try_wait()?.is_none(), "the server has ended");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    /// Kills it, and waits until the next one has adopted its guests.
    pub async fn restart(&mut self) -> Result<()> {
        self.process.kill().and_then(|()| self.process.wait())?;
        self.process = self.command.spawn()?;
        self.wait_until_ready().await
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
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
        self.call("POST", "/v2/sandboxes", json!({ "templateID": "base", "timeout": 3600 })).await
    }

    /// A request about the sandbox that a create has answered with.
    pub async fn about(&mut self, sandbox: &Value, method: &str, route: &str, body: Value) -> Result<Timed> {
        self.call(method, &format!("/sandboxes/{}{route}", text(&sandbox["sandboxID"])?), body).await
    }

    /// Has its Linux guest run a program, through the proxy.
    pub async fn run(&mut self, sandbox: &Value, program: &str, args: &[&str]) -> Result<String> {
        daemon::run_through(&mut self.0, to_guest(sandbox)?, program, args).await
    }

    /// A counter or a gauge of the node's.
    #[cfg(test)]
    pub async fn metric(&mut self, name: &str) -> Result<f64> {
        let request = hyper::Request::get("/metrics").header(HOST, ADDRESS).header("x-api-key", KEY);
        crate::host::field(str::from_utf8(&self.0.send(request.body(Full::default())?).await?)?, name)
    }

    /// Has its bare-metal guest carry out a command, through the proxy, and checks the answer.
    pub async fn expect(&mut self, sandbox: &Value, command: Command, expected: u64) -> Result<()> {
        let request = to_guest(sandbox)?.uri(command.path());
        let answer: u64 = str::from_utf8(&self.0.send(request.body(Full::default())?).await?)?.parse()?;
        ensure!(answer == expected, "the guest answered {command:?} with {answer}, not {expected}");
        Ok(())
    }
}

fn to_guest(sandbox: &Value) -> Result<hyper::http::request::Builder> {
    Ok(hyper::Request::builder()
        .header(HOST, ADDRESS)
        .header("e2b-sandbox-id", text(&sandbox["sandboxID"])?)
        .header("x-access-token", text(&sandbox["envdAccessToken"])?))
}

fn text(field: &Value) -> Result<&str> {
    field.as_str().context("the answer lacks a field")
}
