//! `aenv layer`: looking into OverlayBD layers, in any wrapping. It needs no node.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aenv_overlaybd::{Layer, Source, Stack};
use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use serde_json::{Value, json};

const CHUNK: u64 = 1 << 20;

#[derive(Subcommand)]
pub enum Command {
    /// Describe a layer, and check its index and every compressed block
    Inspect {
        file: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write the bytes of the disk that layers make to standard output
    Cat {
        /// The layers, lowest first
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// The first byte to write
        #[arg(long, default_value_t = 0, value_name = "N")]
        offset: u64,
        /// How many bytes to write at most [default: up to the disk's end]
        #[arg(long, value_name = "N")]
        length: Option<u64>,
    },
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        let outcome = match self {
            Self::Inspect { file, json } => inspect(&file, json),
            Self::Cat { files, offset, length } => cat(&files, offset, length),
        };
        match outcome {
            // The reader has seen enough, as `head` does.
            Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => {}
            other => other?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn open(path: &Path) -> Result<Layer> {
    let open = || -> Result<Layer> {
        let file = File::open(path)?;
        ensure!(!file.metadata()?.is_dir(), "it is a directory");
        Ok(Layer::open(file)?)
    };
    open().with_context(|| path.display().to_string())
}

fn inspect(path: &Path, as_json: bool) -> Result<()> {
    let layer = open(path)?;
    let (index, wrapping) = (layer.index(), layer.wrapping());
    let lsmt_bytes = layer.lsmt().size()?;
    if wrapping.zfile.is_some() {
        copy(layer.lsmt(), 0, lsmt_bytes, &mut io::sink()).with_context(|| path.display().to_string())?;
    }
    let nesting = [wrapping.tar.then_some("tar"), wrapping.zfile.map(|_| "ZFile"), Some("LSMT")];
    let zeroed: u64 =
        index.extents().iter().filter(|extent| extent.data.is_none()).map(|extent| extent.len).sum();
    let facts = [
        ("format", json!(nesting.into_iter().flatten().collect::<Vec<_>>().join(" > "))),
        ("compression", json!(wrapping.zfile.map(|zfile| zfile.algorithm.to_string()))),
        ("block_size", json!(wrapping.zfile.map(|zfile| zfile.block_size))),
        ("blocks", json!(wrapping.zfile.map(|zfile| lsmt_bytes.div_ceil(zfile.block_size.into())))),
        ("checksums", json!(wrapping.zfile.map(|zfile| zfile.checksums))),
        ("file_bytes", json!(File::open(path)?.size()?)),
        ("lsmt_bytes", json!(lsmt_bytes)),
        ("virtual_size", json!(index.virtual_size())),
        ("index_entries", json!(index.entries())),
        ("extents", json!(index.extents().len())),
        ("data_bytes", json!(index.data_bytes())),
        ("zeroed_bytes", json!(zeroed)),
    ];
    let mut out = io::stdout().lock();
    if as_json {
        return Ok(writeln!(out, "{:#}", Value::from_iter(facts))?);
    }
    for (name, value) in facts.iter().filter(|(_, value)| !value.is_null()) {
        let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        writeln!(out, "{:<15}{value}", name.replace('_', " "))?;
    }
    Ok(())
}

fn cat(paths: &[PathBuf], offset: u64, length: Option<u64>) -> Result<()> {
    let stack = Stack::new(paths.iter().map(|path| open(path)).collect::<Result<_>>()?)?;
    let size = stack.virtual_size();
    ensure!(offset <= size, "--offset {offset} is past the disk's end, at {size}");
    let names = || paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ");
    copy(&stack, offset, offset.saturating_add(length.unwrap_or(size)).min(size), &mut io::stdout().lock())
        .with_context(|| format!("copying from {}", names()))
}

fn copy(source: &dyn Source, start: u64, end: u64, out: &mut impl Write) -> Result<()> {
    let mut buffer = vec![0; CHUNK as usize];
    for at in (start..end).step_by(CHUNK as usize) {
        let chunk = &mut buffer[..CHUNK.min(end - at) as usize];
        source.read_into(chunk, at)?;
        out.write_all(chunk)?;
    }
    Ok(out.flush()?)
}
