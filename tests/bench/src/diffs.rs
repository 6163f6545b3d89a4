//! Whether a diff's cost follows what changed, and not how many files there are, with Linux on a real node.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::local_node::{Node, isolated};
use crate::row::Row;
use crate::sampling::in_turns;
use crate::{Options, report};

/// Of each side. A directory has a hundred files.
const DIRECTORIES: [usize; 2] = [1000, 100];
const CHANGED: usize = 10;
const FILL: &str = "
import os, sys
for directory in range(int(sys.argv[1])):
    os.mkdir(f'/code/{directory}')
    for name in range(100):
        file = os.open(f'/code/{directory}/{name}', os.O_CREAT | os.O_WRONLY)
        os.write(file, b'a line\\n')
        os.close(file)
";

/// A snapshot that differs from its parent in files that are spread over all the directories.
fn changed_snapshot(node: &Node, directories: usize) -> Result<String> {
    let id = node.run(&["start", "--detach", "--timeout", "3600", "base"])?;
    node.run(&["exec", &id, "python3", "-c", FILL, &directories.to_string()])?;
    node.run(&["snapshot", "create", "--no-memory", &id])?;
    let edits = (0..CHANGED).map(|place| format!("echo more >>/code/{}/50;", place * directories / CHANGED));
    node.run(&["exec", &id, "sh", "-ec", &edits.collect::<String>()])?;
    let snapshot = node.run(&["snapshot", "create", "--no-memory", &id])?;
    node.run(&["delete", &id]).map(|_| snapshot)
}

fn sample(node: &Node, snapshot: &str) -> Result<f64> {
    let began = Instant::now();
    let changes: Vec<Value> = serde_json::from_str(&node.run(&["diff", snapshot, "--output", "json"])?)?;
    let time = began.elapsed();
    ensure!(changes.len() == CHANGED, "the diff has {} changes", changes.len());
    Ok(time.as_secs_f64() * 1000.0)
}

pub fn measure(row: &Row, options: &Options) -> Result<()> {
    let (samples, options) = isolated(options, |_| {
        let node = Node::up(&[])?;
        let snapshots = [changed_snapshot(&node, DIRECTORIES[0])?, changed_snapshot(&node, DIRECTORIES[1])?];
        in_turns(options.samples.unwrap_or(row.samples), |side, _| sample(&node, &snapshots[side]))
    })?;
    report::print_row(row, &samples, &options);
    Ok(())
}
