//! The rows for images, templates and the catalog. They compare no VMMs, so each takes its own samples.

mod conversion;
mod lookup;
mod remote;

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub use self::conversion::convert;
use crate::row::Row;
use crate::scenario::ImageRow;
use crate::{Options, report};

pub fn measure(row: &Row, kind: ImageRow, options: &Options) -> Result<()> {
    let (rounds, mut emulated) = (options.samples.unwrap_or(row.samples), false);
    let samples = match kind {
        ImageRow::ConversionTime => conversion::time(&options.dir, rounds)?,
        ImageRow::ConversionMemory => conversion::memory(rounds)?,
        ImageRow::Lookup => lookup::time(&options.dir, rounds)?,
        ImageRow::CatalogChange => crate::catalog::time(&options.dir, rounds)?,
        ImageRow::FetchedShare | ImageRow::CacheShare => {
            emulated = aenv_node::doctor::examine(false).mode != aenv_node::Mode::Native;
            [vec![remote::share(kind, emulated)?], Vec::new()]
        }
    };
    report::print_row(row, &samples, &Options { emulated, ..options.clone() });
    Ok(())
}

fn shell(directory: &Path, script: &str) -> Result<String> {
    let output =
        Command::new("sh").args(["-ec", script]).current_dir(directory).output().context("cannot run sh")?;
    ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
