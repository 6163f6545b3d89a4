//! What the egress gateway costs, beside nginx.
//!
//! The bare-metal guest has no TCP, so a network namespace takes its place on the sandbox's link, and curl runs there.
//! Both sides use that link. nginx is the server on the internet, and is reached through the sandbox's NAT.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::UdpSocket;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use aenv_baremetal::built_binary;
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;

use super::server::{Api, Server};
use crate::Options;
use crate::host::field;
use crate::report::{percentile, print_row};
use crate::row::Row;
use crate::scenario::EgressRow;

const INTERNET: &str = "203.0.113.10";
const FILE_BYTES: u64 = 512 << 20;
const REQUESTS: usize = 300;
const STREAMS: usize = 1000;
/// curl runs no more than 300 transfers at once.
const STREAMS_PER_CURL: usize = 250;

/// A process that is ended, with its children, when this is dropped.
struct Running(Child);

impl Running {
    fn start(mut command: Command) -> Result<Running> {
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        Ok(Running(command.stdout(Stdio::piped()).spawn()?))
    }

    fn first_line(&mut self) -> Result<String> {
        BufReader::new(self.0.stdout.take().context("no output")?)
            .lines()
            .next()
            .context("it has ended")?
            .map_err(Into::into)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        let _ = self.0.wait();
    }
}

fn shell(dir: &Path, script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(dir).env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command
}

fn output(mut command: Command) -> Result<String> {
    let output = command.output()?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// nginx, and a name server that gives its address for every name.
fn start_internet(dir: &Path) -> Result<Running> {
    output(shell(
        dir,
        &format!(
            "ip address add {INTERNET} dev lo; head -c {FILE_BYTES} /dev/urandom >large; echo small >small
             openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench -keyout key.pem -out cert.pem \
                 -addext subjectAltName=DNS:packages.test,DNS:api.test,DNS:direct.test -addext basicConstraints=CA:FALSE"
        ),
    ))?;
    let root = dir.display();
    let config = format!(
        "daemon off; user root; worker_processes auto; pid nginx.pid; error_log stderr; events {{ worker_connections 4096; }}
         http {{ access_log off; sendfile on; tcp_nopush on; keepalive_requests 100000; expires 1h; root {root};
             server {{ listen {INTERNET}:80; listen {INTERNET}:443 ssl backlog=4096; ssl_protocols TLSv1.3;
                 ssl_certificate {root}/cert.pem; ssl_certificate_key {root}/key.pem;
                 location /slow {{ alias {root}/large; limit_rate 32k; }} }} }}"
    );
    fs::write(dir.join("nginx.conf"), config)?;
    let names = UdpSocket::bind((INTERNET, 53))?;
    std::thread::spawn(move || -> std::io::Result<()> {
        let mut query = [0; 512];
        loop {
            let (_, client) = names.recv_from(&mut query)?;
            let end =
                query[12..].iter().position(|&byte| byte == 0).map_or(12, |at| (at + 17).min(query.len()));
            let record: &[u8] =
                if query[end - 3] == 1 { b"\xc0\x0c\0\x01\0\x01\0\0\0\0\0\x04\xcb\0\x71\x0a" } else { b"" };
            let header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, u8::from(!record.is_empty()), 0, 0, 0, 0];
            names.send_to(&[&header, &query[12..end], record].concat(), client)?;
        }
    });
    Running::start(shell(dir, "exec nginx -e stderr -p . -c $PWD/nginx.conf"))
}

struct Guest<'a> {
    holder: Running,
    dir: &'a Path,
}

impl<'a> Guest<'a> {
    async fn create(
        api: &mut Api,
        server: &Server,
        dir: &'a Path,
        network: serde_json::Value,
    ) -> Result<Guest<'a>> {
        let request = json!({ "templateID": "base", "timeout": 3600, "network": network });
        let id = api.call("POST", "/v2/sandboxes", request).await?.answer["sandboxID"].to_string();
        fs::write(dir.join("resolv.conf"), "nameserver 169.254.0.22\n")?;
        let hold = "exec unshare --net --mount sh -ec 'mount --bind resolv.conf /etc/resolv.conf; echo $$; exec sleep 1d'";
        let mut holder = Running::start(shell(dir, hold))?;
        let (pid, vmms) = (holder.first_line()?, server.data_dir().join("vmms"));
        let swap = format!(
            "vmm=$(basename $(grep -l '{id}' {}/*.books) .books)
             nsenter --net=$(find /proc/$vmm/fd -lname 'net:*') sh -ec '
                 ip link set tap0 down; ip link set tap0 name unused; ip address flush dev unused
                 ip link add tap0 type veth peer name eth0 netns {pid}
                 ip address add 169.254.0.22/30 dev tap0; ip link set tap0 up'
             nsenter --net --target {pid} sh -ec '
                 ip address add 169.254.0.21/30 dev eth0; ip link set eth0 up; ip route add default via 169.254.0.22'
             curl -sf -H 'X-API-Key: {}' {}/network/authority | cat - cert.pem >bundle.pem",
            vmms.display(),
            super::server::KEY,
            super::server::ADDRESS,
        );
        output(shell(dir, &swap)).map(|_| Guest { holder, dir })
    }

    fn curl(&self, arguments: &str) -> Command {
        let (pid, dir) = (self.holder.0.id(), self.dir.display());
        let curl = format!("curl -sSf --http1.1 --cacert {dir}/bundle.pem -o /dev/null {arguments}");
        shell(self.dir, &format!("exec nsenter --net --mount --target {pid} {curl}"))
    }

    /// The median of its transfers, in milliseconds.
    fn time(&self, arguments: &str) -> Result<f64> {
        let times = output(self.curl(&format!("-w '%{{time_total}}\\n' {arguments}")))?;
        let times = times.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        Ok(1000.0 * percentile(&times, 50).context("no transfer")?)
    }
}

pub async fn measure(row: &Row, kind: EgressRow, options: &Options) -> Result<()> {
    let scratch = tempfile::tempdir_in(&options.disk_dir)?;
    let (dir, _nginx) = (scratch.path(), start_internet(scratch.path())?);
    let mut command = Command::new(built_binary("aenv-server")?);
    command.args(["--open-range", INTERNET, "--dns-server", INTERNET, "--package-host", "packages.test"]);
    command.arg("--upstream-ca").arg(dir.join("cert.pem"));
    let (server, mut api) =
        (Server::launch(&options.disk_dir, 128, None, command).await?, Api::connect().await?);
    api.call("POST", "/secrets", json!({ "name": "key", "value": "0123456789abcdef" })).await?;
    let rules = json!({ "api.test": [{ "transform": { "headers": { "Authorization": "Bearer ${e2b.secrets.key}" } } }] });
    let plain = Guest::create(&mut api, &server, dir, json!({})).await?;
    let ruled = Guest::create(&mut api, &server, dir, json!({ "rules": rules })).await?;
    // Every name has one address, and a sandbox that has looked up a package host sends all for that to the gateway.
    let packaged = Guest::create(&mut api, &server, dir, json!({})).await?;

    let mut samples = [Vec::new(), Vec::new()];
    for round in 0..=options.samples.unwrap_or(row.samples) {
        let pair = match kind {
            EgressRow::Cached { scheme } => {
                let ours = packaged.time(&format!("{scheme}://packages.test/large"))?;
                // From the second round on, nginx could not serve it.
                if round == 0 {
                    fs::rename(dir.join("large"), dir.join("moved"))?;
                    rustix::fs::sync();
                }
                [ours, plain.time(&format!("{scheme}://direct.test/moved"))?]
            }
            EgressRow::Rule { is_kept_alive } => {
                let flags = if is_kept_alive { "" } else { "--no-sessionid -H 'Connection: close'" };
                let requests = |host| format!("{flags} 'https://{host}/small?[1-{REQUESTS}]'");
                let (with, without) =
                    (ruled.time(&requests("api.test"))?, plain.time(&requests("direct.test"))?);
                [with - without, without]
            }
            EgressRow::Streams => {
                samples = memory_with_streams(&ruled, &server).await?.map(|mib| vec![mib]);
                break;
            }
        };
        samples.iter_mut().zip(pair).filter(|_| round > 0).for_each(|(all, sample)| all.push(sample));
    }
    print_row(row, &samples, options);
    Ok(())
}

/// What the gateway holds after 45 seconds, and after 15.
async fn memory_with_streams(guest: &Guest<'_>, server: &Server) -> Result<[f64; 2]> {
    let flags =
        format!("--parallel --parallel-immediate --parallel-max {STREAMS_PER_CURL} --no-progress-meter");
    let start =
        |_| Running::start(guest.curl(&format!("{flags} 'https://api.test/slow?[1-{STREAMS_PER_CURL}]'")));
    let _clients = (0..STREAMS / STREAMS_PER_CURL).map(start).collect::<Result<Vec<_>>>()?;
    let after = async |seconds| {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        let open =
            output(shell(guest.dir, &format!("ss -Htn state established dst {INTERNET}:443 | wc -l")))?;
        ensure!(open.trim().parse() == Ok(STREAMS), "{} streams are open", open.trim());
        let status = output(shell(
            guest.dir,
            &format!("cat /proc/$(pgrep -x -P {} aenv-egress)/status", server.pid()),
        ))?;
        Ok(field(&status, "RssAnon:")? / 1024.0)
    };
    let early = after(15).await?;
    Ok([after(30).await?, early])
}
