//! The writer: a fork of the VMM that copies a capture's memory while the guest runs on.
//!
//! The fork leaves it a consistent image of just the changed ranges. It is the child of a threaded
//! process, so it takes no lock and allocates nothing. It keeps two descriptors, the layer and its
//! channel, and runs under a seccomp list of its own. Children that have mapped the unfinished layer
//! fault on its missing pages; the writer fills those first and wakes them.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use aenv_seccomp::Filter;
use aenv_vmm_protocol::side_channel::{self, MAX_WAITING_CHILDREN};
use aenv_vmm_protocol::{PAGE, PageRun};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mm::Advice;
use rustix::process::{Pid, WaitOptions, waitpid};

use super::copy::Source;
use super::{LayerCopy, Ram};
use crate::error::{Context, Error};
use crate::process::exit_now;

/// The fork copies the page tables of this many ranges at most, which cover all changed pages.
const MOST_FORKED_RANGES: usize = 64;
/// How long the copy holds off for a child's next fault. Sleeping would cost more than the wait.
const POLLS_FOR_NEXT_FAULT: u32 = 32;
/// The copy goes on however busy the children are.
const MOST_FAULTS_BETWEEN_BATCHES: usize = 1024;
const USERFAULTFD_IOC_NEW: libc::Ioctl = 0xAA00;
const UFFDIO_WAKE: libc::Ioctl = 0x8010_AA02;
const UFFD_EVENT_PAGEFAULT: u8 = 0x12;

/// Makes a userfaultfd for this process, from `/dev/userfaultfd` so that it catches KVM's faults too.
pub fn new_userfaultfd(device: OwnedFd) -> Result<OwnedFd, Error> {
    // SAFETY: this request takes flags, not a pointer.
    let fd =
        unsafe { libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW, libc::O_CLOEXEC | libc::O_NONBLOCK) };
    if fd < 0 {
        return Err(io::Error::last_os_error()).context("make a userfaultfd");
    }
    // SAFETY: the kernel has just made the descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// A writer that has not been waited for.
pub struct Writer(Pid);

impl Writer {
    /// Forks a writer, which runs `copy` and reports on `channel`. The guest must be frozen.
    pub fn fork(ram: &Ram, copy: &mut LayerCopy, channel: &OwnedFd, filter: &Filter) -> io::Result<Self> {
        let ranges = covering_ranges(copy.runs());
        let advise =
            |advice| ranges.iter().try_for_each(|range| ram.advise(range.offset(), range.bytes(), advice));
        let forked = advise(Advice::LinuxDoFork).and_then(|()| {
            // SAFETY: a fork, without libc's handlers. The child runs only `write_layer`, which uses
            // no lock that another thread may have held, and never returns.
            match unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) } {
                0 => write_layer(copy, channel, filter),
                pid => Pid::from_raw(pid.max(0) as i32).map(Self).ok_or_else(io::Error::last_os_error),
            }
        });
        // Failing here only makes the next fork copy more page tables.
        let _ = advise(Advice::LinuxDontFork);
        forked
    }

    pub fn wait(self) {
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.0), WaitOptions::empty()));
    }
}

/// Few ranges that cover all `runs`, leaving out the widest gaps between them.
fn covering_ranges(runs: &[PageRun]) -> Vec<PageRun> {
    let mut cuts: Vec<usize> = (1..runs.len()).collect();
    if cuts.len() >= MOST_FORKED_RANGES {
        let gap_before = |&at: &usize| std::cmp::Reverse(runs[at].0 - runs[at - 1].0 - runs[at - 1].1);
        cuts.select_nth_unstable_by_key(MOST_FORKED_RANGES - 1, gap_before);
        cuts.truncate(MOST_FORKED_RANGES - 1);
    }
    cuts.extend([0, runs.len()]);
    cuts.sort_unstable();
    cuts.dedup();
    let span = |first: PageRun, last: PageRun| PageRun(first.0, last.0 + last.1 - first.0);
    cuts.windows(2).map(|cut| span(runs[cut[0]], runs[cut[1] - 1])).collect()
}

fn write_layer(copy: &mut LayerCopy, channel: &OwnedFd, filter: &Filter) -> ! {
    let layer = copy.as_fd().as_raw_fd() as u32;
    let (low, high) = (layer.min(channel.as_raw_fd() as u32), layer.max(channel.as_raw_fd() as u32));
    let close = |first: u32, end: u32| {
        if first < end {
            // SAFETY: the owners of these descriptors never run again in this process.
            unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0) };
        }
    };
    close(0, low);
    close(low + 1, high);
    close(high + 1, u32::MAX);
    if filter.apply().is_err() {
        exit_now(1);
    }
    let mut children = Children { channel: Some(channel), waiting: [const { None }; _], count: 0 };
    let outcome = copy.run(|source| children.serve(source));
    // The server seals the layer as soon as it hears, and must find no writer.
    // SAFETY: `copy` is not used again, and the process ends before it is dropped.
    unsafe { libc::close(layer as i32) };
    exit_now(i32::from(side_channel::report_copy(channel, &outcome).is_err()))
}

/// The children that have mapped the unfinished layer: where each has its RAM, and its userfaultfd.
struct Children<'a> {
    /// Absent once the server has gone.
    channel: Option<&'a OwnedFd>,
    waiting: [Option<(u64, OwnedFd)>; MAX_WAITING_CHILDREN],
    count: usize,
}

impl Children<'_> {
    /// Serves faults until they pause. A child that has just been served will soon fault again, and
    /// would wait for a whole batch if the copy went on at once.
    fn serve(&mut self, source: &Source) -> io::Result<()> {
        let (mut served, mut empty_polls_left) = (0, 0);
        while let Some(channel) = self.channel {
            let mut sources: [PollFd; MAX_WAITING_CHILDREN + 1] = std::array::from_fn(|at| {
                let child = self.waiting.get(at.wrapping_sub(1)).and_then(Option::as_ref);
                PollFd::new(child.map_or(channel, |(_, userfaultfd)| userfaultfd), PollFlags::IN)
            });
            let sources = &mut sources[..=self.count];
            rustix::io::retry_on_intr(|| poll(sources, Some(&Timespec::default())))?;
            let served_before = served;
            for (polled, (ram_address, userfaultfd)) in sources[1..].iter().zip(self.waiting.iter().flatten())
            {
                if polled.revents().contains(PollFlags::IN) {
                    served += fill_faults(source, *ram_address, userfaultfd)?;
                }
            }
            if !sources[0].revents().is_empty() {
                match side_channel::accept(channel) {
                    // A child without a place is woken by the server, when the layer is whole.
                    Ok((ram_address, Some(userfaultfd))) if self.count < MAX_WAITING_CHILDREN => {
                        self.waiting[self.count] = Some((ram_address, userfaultfd));
                        self.count += 1;
                    }
                    Ok(_) => {}
                    Err(_) => self.channel = None,
                }
            } else if served > MOST_FAULTS_BETWEEN_BATCHES {
                break;
            } else if served > served_before {
                empty_polls_left = POLLS_FOR_NEXT_FAULT;
            } else if empty_polls_left == 0 {
                break;
            } else {
                empty_polls_left -= 1;
            }
        }
        Ok(())
    }
}

/// Returns how many faults there were. Trouble with one child's descriptor is that child's alone.
fn fill_faults(source: &Source, ram_address: u64, userfaultfd: &OwnedFd) -> io::Result<usize> {
    let mut buffer = [0u8; 32 * 8];
    let len = rustix::io::read(userfaultfd, &mut buffer).unwrap_or(0);
    let (messages, _) = buffer[..len].as_chunks::<32>();
    for message in messages.iter().filter(|message| message[0] == UFFD_EVENT_PAGEFAULT) {
        let address = u64::from_ne_bytes(message.as_chunks::<8>().0[2]) & !(PAGE - 1);
        if let Ok(page) = u32::try_from(address.wrapping_sub(ram_address) / PAGE) {
            source.write_page(page)?;
        }
        // SAFETY: the request reads a start and a length from the array.
        unsafe { libc::ioctl(userfaultfd.as_raw_fd(), UFFDIO_WAKE, [address, PAGE].as_ptr()) };
    }
    Ok(messages.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forked_ranges_cover_every_run_and_skip_the_widest_gaps() {
        assert_eq!(covering_ranges(&[]), []);
        assert_eq!(covering_ranges(&[PageRun(1, 2), PageRun(9, 1)]), [PageRun(1, 2), PageRun(9, 1)]);
        let runs: Vec<PageRun> = (0..500).map(|n| PageRun(n * 2 + n / 250 * 100_000, 1)).collect();
        let ranges = covering_ranges(&runs);
        assert_eq!(ranges.len(), MOST_FORKED_RANGES);
        assert!(runs.iter().all(|run| ranges.iter().any(|r| r.0 <= run.0 && run.0 + run.1 <= r.0 + r.1)));
        assert!(ranges.iter().map(|range| range.1).sum::<u32>() < 1000);
    }
}
