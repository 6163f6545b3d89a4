//! `aenv-bench`: measures aenv's VMM beside Firecracker, on the same guests in the same run.

mod api;
mod catalog;
mod cluster;
mod commands;
mod daemon;
mod density;
mod diffs;
mod empty_disk;
mod emulated;
mod firecracker;
mod growth;
mod host;
mod http;
mod images;
mod local_node;
mod network;
mod ours;
mod report;
mod row;
mod rows;
mod run;
mod sampling;
mod scenario;
mod vmm;
mod warm;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;

use crate::row::Row;
use crate::rows::ROWS;
use crate::scenario::Scenario;

/// Measures aenv's VMM beside Firecracker. Needs root.
#[derive(Clone, Parser)]
#[command(version, after_help = rows::help())]
struct Options {
    /// A Firecracker binary to compare with
    #[arg(long, value_name = "PATH")]
    firecracker: Option<PathBuf>,
    /// Print one JSON object for each row
    #[arg(long)]
    json: bool,
    /// Where both VMMs keep their snapshots
    #[arg(long, default_value = "/dev/shm")]
    dir: PathBuf,
    /// The same for the rows that count the host's memory, which tmpfs would be part of
    #[arg(long, default_value = "/var/tmp")]
    disk_dir: PathBuf,
    /// The source distribution of cachetools, which the guests of `density-diverged` work on
    #[arg(long, default_value = "examples/software-task/cachetools-5.5.2.tar.gz")]
    project: PathBuf,
    /// Samples for each row, in place of the row's own number
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    samples: Option<u32>,
    /// Boot this Linux kernel (ELF) in place of the default one
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    /// This is the emulated node
    #[arg(long, hide = true)]
    emulated: bool,
    /// Convert the image in this directory, for a row that needs a process of its own
    #[arg(long, hide = true)]
    convert: Option<PathBuf>,
    /// Rows to measure, all by default; a final * matches any ending
    #[arg(value_name = "ROW")]
    rows: Vec<String>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(directory) = &options.convert {
        return images::convert(directory);
    }
    let (mut linux, bare_metal): (Vec<&Row>, Vec<&Row>) =
        rows::select(ROWS, &options.rows)?.into_iter().partition(|row| row.scenario.needs_linux());
    if !options.json && !options.emulated {
        report::print_heading();
    }
    // One thread, so that neither VMM's figures include a hop between the benchmark's own threads.
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    let (networked, bare_metal): (Vec<&Row>, Vec<&Row>) =
        bare_metal.into_iter().partition(|row| row.scenario.needs_network());
    runtime()?.block_on(run::measure(&bare_metal, &options, None))?;
    for row in networked {
        let measure = || {
            network::isolate()
                .and_then(|()| network::allow_long_frames())
                .context("cannot make a network namespace")?;
            match row.scenario {
                Scenario::Api(kind) => runtime()?.block_on(api::measure(row, kind, &options)),
                _ => runtime()?.block_on(run::measure(&[row], &options, None)),
            }
        };
        // Only that thread enters the namespace.
        aenv_common::on_own_thread(measure)??;
    }
    let mut scales = None;
    let is_apart = |row: &mut &Row| {
        matches!(
            row.scenario,
            Scenario::ResumeOnEmptyDisk
                | Scenario::ShortCommands
                | Scenario::Diff
                | Scenario::Image(_)
                | Scenario::Cluster(_)
                | Scenario::Growth(_)
        )
    };
    for row in linux.extract_if(.., is_apart) {
        let measured = match row.scenario {
            Scenario::Image(kind) => images::measure(row, kind, &options),
            Scenario::Cluster(kind) => cluster::measure(row, kind, &options, &mut scales),
            Scenario::Growth(kind) => growth::measure(row, kind, &options),
            Scenario::Diff => diffs::measure(row, &options),
            Scenario::ShortCommands => commands::measure(row, &options),
            _ => empty_disk::measure(row, &options),
        };
        measured.with_context(|| format!("in row {}", row.name))?;
    }
    if linux.is_empty() {
        return Ok(());
    }
    let Some(images) = emulated::images_if_linux_runs_here(&options)? else {
        return emulated::measure_in_node(&linux, &options);
    };
    network::isolate().context("cannot make a network namespace")?;
    let (after_work, linux): (Vec<&Row>, Vec<&Row>) =
        linux.into_iter().partition(|row| matches!(row.scenario, Scenario::AfterWork(_)));
    runtime()?.block_on(run::measure(&linux, &options, Some(&images)))?;
    runtime()?.block_on(density::measure(&after_work, &images, &options))
}
