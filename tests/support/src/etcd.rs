//! A real etcd on loopback, which can be killed and brought back.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Child, Command};
use std::time::Duration;

/// The server, which ends when this is dropped.
pub struct Server {
    /// Where it listens for clients.
    pub url: String,
    /// Where it listens for other members, and where it says how it is.
    side_ports: [u16; 2],
    flags: Vec<String>,
    dir: tempfile::TempDir,
    process: Option<Child>,
}

fn free_port() -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

impl Server {
    /// Starts an empty one.
    pub fn start() -> io::Result<Server> {
        Server::start_with("http", Vec::new())
    }

    /// The same, with more flags.
    pub fn start_with(scheme: &str, flags: Vec<String>) -> io::Result<Server> {
        let (url, side_ports) =
            (format!("{scheme}://127.0.0.1:{}", free_port()?), [free_port()?, free_port()?]);
        let mut server = Server { url, side_ports, flags, dir: tempfile::tempdir()?, process: None };
        server.revive().map(|()| server)
    }

    /// Kills it.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }

    /// Kills it, and deletes its data.
    pub fn wipe(&mut self) -> io::Result<()> {
        self.kill();
        fs::remove_dir_all(self.dir.path().join("data"))
    }

    /// Starts it again, and waits until it serves.
    pub fn revive(&mut self) -> io::Result<()> {
        let [peer, status] = self.side_ports.map(|port| format!("http://127.0.0.1:{port}"));
        let log = self.dir.path().join("log");
        let mut process = Command::new("etcd")
            .current_dir(self.dir.path())
            .args(["--data-dir=data", "--heartbeat-interval=20", "--election-timeout=200"])
            .args(["--listen-client-urls", &self.url, "--advertise-client-urls", &self.url])
            .args(["--listen-peer-urls", &peer, "--listen-metrics-urls", &status])
            .args(&self.flags)
            .stderr(File::create(&log)?)
            .spawn()
            .map_err(|error| io::Error::other(format!("cannot run etcd (package etcd-server): {error}")))?;
        while !self.is_healthy().unwrap_or(false) {
            if process.try_wait()?.is_some() {
                return Err(io::Error::other(format!("etcd ended: {}", fs::read_to_string(log)?)));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        self.process = Some(process);
        Ok(())
    }

    fn is_healthy(&self) -> io::Result<bool> {
        let (mut stream, mut answer) =
            (TcpStream::connect((Ipv4Addr::LOCALHOST, self.side_ports[1]))?, [0; 12]);
        stream.write_all(b"GET /health HTTP/1.0\r\n\r\n")?;
        stream.read_exact(&mut answer).map(|()| answer.ends_with(b"200"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
