//! A guest's serial console. Only the end of its output is kept, so a flood costs a fixed amount.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::Instant;

const KEPT_BYTES: usize = 32 << 10;
/// The VMM writes byte by byte. After this many reads in a second, output is left to gather.
const EAGER_READS: u32 = 2000;
const GATHER: Duration = Duration::from_millis(2);

#[derive(Default)]
struct Output {
    kept: VecDeque<u8>,
    total: usize,
}

/// Reads a guest's console and types on it. Each clone has its own place in the output.
#[derive(Clone)]
pub struct Console {
    input: Option<Arc<pipe::Sender>>,
    output: watch::Receiver<Output>,
    position: usize,
}

impl Console {
    /// The future collects the output, and ends when the pipe does.
    pub(crate) fn new(input: pipe::Sender, output: pipe::Receiver) -> (Self, impl Future<Output = ()>) {
        let (sink, receiver) = watch::channel(Output::default());
        (Self { input: Some(Arc::new(input)), output: receiver, position: 0 }, collect(output, sink))
    }

    pub(crate) fn close_input(&mut self) {
        self.input = None;
    }

    /// Types `bytes`.
    pub async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        let input = self.input.as_deref().ok_or(io::ErrorKind::BrokenPipe)?;
        while !bytes.is_empty() {
            match rustix::io::write(input, bytes) {
                Err(rustix::io::Errno::AGAIN) => tokio::time::sleep(GATHER).await,
                written => bytes = &bytes[written?..],
            }
        }
        Ok(())
    }

    /// Waits for output that this handle has not yet read; `None` once the VMM has gone.
    pub async fn read(&mut self) -> Option<Vec<u8>> {
        let output = self.output.wait_for(|output| output.total > self.position).await.ok()?;
        let fresh = (output.total - self.position).min(output.kept.len());
        self.position = output.total;
        Some(output.kept.range(output.kept.len() - fresh..).copied().collect())
    }

    /// All output that is kept, as text without control characters but for line ends and tabs.
    pub fn tail(&self) -> String {
        let bytes = Vec::from(self.output.borrow().kept.clone());
        String::from_utf8_lossy(&bytes)
            .chars()
            .filter(|c| !c.is_control() || matches!(c, '\n' | '\t'))
            .collect()
    }
}

async fn collect(pipe: pipe::Receiver, sink: watch::Sender<Output>) {
    let (mut second, mut reads) = (Instant::now(), 0);
    while pipe.readable().await.is_ok() {
        let mut bytes = [0; 4096];
        match pipe.try_read(&mut bytes) {
            Ok(count @ 1..) => sink.send_modify(|output| {
                output.kept.drain(..(output.kept.len() + count).saturating_sub(KEPT_BYTES));
                output.kept.extend(&bytes[..count]);
                output.total += count;
            }),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            _ => return,
        }
        if second.elapsed() > Duration::from_secs(1) {
            (second, reads) = (Instant::now(), 0);
        }
        reads += 1;
        if reads > EAGER_READS {
            tokio::time::sleep(GATHER).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::main(flavor = "current_thread")]
    async fn flood() {
        let ((input, _typed), (mut guest, output)) = (pipe::pipe().unwrap(), pipe::pipe().unwrap());
        let (mut console, collecting) = Console::new(input, output);
        let printing = async move {
            for _ in 0..4 << 10 {
                guest.write_all(&[b'y'; 4096]).await.unwrap();
            }
            guest.write_all(b"last words").await.unwrap();
        };
        tokio::join!(printing, collecting);
        assert!(console.tail().ends_with("ylast words"));
        assert_eq!(console.read().await.unwrap().len(), KEPT_BYTES);
    }

    #[test]
    fn of_a_flood_as_large_as_all_memory_the_end_is_kept() {
        aenv_test_support::cap::capped(16, flood);
    }
}
