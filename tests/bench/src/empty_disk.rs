//! Resuming a paused sandbox on a node that has never seen it, counted in round trips to S3.
//!
//! Two real nodes are driven by the `aenv` command. Each request is held for 20 ms, and then until the
//! node has gone quiet: those that are let go together could not depend on each other, and are one trip.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use aenv_test_support::s3::{Fault, KEY, Server};
use anyhow::{Result, ensure};

use crate::local_node::{Node, isolated};
use crate::row::Row;
use crate::{Options, report};

const LATENCY: Duration = Duration::from_millis(20);
/// An emulated node takes about this much longer to send requests that are meant to go out together.
const EMULATION_SLOWDOWN: u32 = 25;
const START: &str = "python3 -c 'import time; state = bytes(range(256)) * 65536; time.sleep(1e6)' \
    </dev/null &>/dev/null & echo $! >/dev/shm/pid; sleep 5";
const FIRST_COMMAND: &str = "kill -0 $(</dev/shm/pid) && echo alive";

#[derive(Default)]
struct Trips {
    count: u32,
    requests: u32,
    last_request: Option<Instant>,
}

fn hold(trips: &Mutex<Trips>, let_go: &Condvar, quiet: Duration) {
    let mut trips = trips.lock().unwrap_or_else(PoisonError::into_inner);
    (trips.requests, trips.last_request) = (trips.requests + 1, Some(Instant::now()));
    let ours = trips.count;
    while trips.count == ours {
        match trips.last_request.and_then(|last| quiet.checked_sub(last.elapsed())) {
            Some(left) => trips = let_go.wait_timeout(trips, left).unwrap_or_else(PoisonError::into_inner).0,
            None => trips.count += 1,
        }
    }
    let_go.notify_all();
}

fn node(name: &str, repository: &str) -> Result<Node> {
    let settings = [
        ("AENV_NODE_ID", name),
        ("AENV_REPOSITORY", repository),
        ("AWS_ACCESS_KEY_ID", KEY.0),
        ("AWS_SECRET_ACCESS_KEY", KEY.1),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ];
    Node::up(&settings)
}

fn sample(is_emulated: bool) -> Result<f64> {
    let s3 = Server::start()?;
    let repository = s3.url(if is_emulated { "10.0.2.2" } else { "127.0.0.1" }, "bench");
    let first = node("first", &repository)?;
    let id = first.run(&["start", "--detach", "--timeout", "3600", "base"])?;
    first.run(&["exec", &id, "bash", "-c", START])?;
    first.run(&["pause", "--wait", "stored", &id])?;
    drop(first);

    let second = node("second", &repository)?;
    let (trips, let_go) = (Arc::new(Mutex::new(Trips::default())), Condvar::new());
    let (counted, quiet) = (trips.clone(), LATENCY * if is_emulated { EMULATION_SLOWDOWN } else { 1 });
    s3.set_rule(move |_, _| {
        // Deleting the paused state, and giving up holds, keep nobody waiting; they count all the same.
        hold(&counted, &let_go, quiet);
        Fault::None
    });
    second.run(&["resume", &id])?;
    ensure!(second.run(&["exec", &id, "bash", "-c", FIRST_COMMAND])? == "alive", "its process is gone");
    s3.set_rule(|_, _| Fault::None);
    let Trips { count, requests, .. } = *trips.lock().unwrap_or_else(PoisonError::into_inner);
    eprintln!("resume-empty-disk: {requests} requests");
    second.run(&["delete", &id])?;
    Ok(count.into())
}

pub fn measure(row: &Row, options: &Options) -> Result<()> {
    let count = options.samples.unwrap_or(row.samples);
    let (samples, options) =
        isolated(options, |is_emulated| (0..count).map(|_| sample(is_emulated)).collect())?;
    report::print_row(row, &[samples, Vec::new()], &options);
    Ok(())
}
