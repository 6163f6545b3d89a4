//! What a checkpoint after every command adds to a run of short commands, with Linux on a real node.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::local_node::{Node, isolated};
use crate::row::Row;
use crate::sampling::in_turns;
use crate::{Options, report};

const COMMANDS: usize = 100;

/// The clock stops once the last checkpoint is listed.
fn sample(node: &Node, takes_checkpoints: bool) -> Result<f64> {
    let policy: &[&str] = if takes_checkpoints { &["--checkpoints", "100"] } else { &[] };
    let id = node.run(&[&["start", "--detach", "--timeout", "3600", "base"], policy].concat())?;
    let began = Instant::now();
    for count in 1..=COMMANDS {
        let lines = node.run(&["exec", &id, "sh", "-c", "echo >>log; wc -l <log"])?;
        ensure!(lines == count.to_string(), "the file has {lines} lines after {count} commands");
    }
    let listed: Vec<Value> =
        serde_json::from_str(&node.run(&["checkpoint", "list", &id, "--output", "json"])?)?;
    let time = began.elapsed();
    ensure!(
        listed.len() == if takes_checkpoints { COMMANDS } else { 0 },
        "there are {} checkpoints",
        listed.len()
    );
    node.run(&["delete", &id])?;
    Ok(time.as_secs_f64() * 1000.0)
}

pub fn measure(row: &Row, options: &Options) -> Result<()> {
    let (samples, options) = isolated(options, |_| {
        let node = Node::up(&[])?;
        in_turns(options.samples.unwrap_or(row.samples), |side, _| sample(&node, side == 0))
    })?;
    report::print_row(row, &samples, &options);
    Ok(())
}
