//! A guest with no operating system: it takes commands on the serial port or from a server, in ring 3, and halts
//! between them. It runs at native speed even where KVM emulates ring 0.

#![no_std]
#![no_main]

mod daemon;
mod devices;
mod protocol;
mod serial;
mod virtio;

use core::arch::{asm, global_asm};
use core::ptr::with_exposed_provenance_mut;
use core::sync::atomic::{AtomicU64, Ordering};

use daemon::Daemon;
use protocol::{FIRST_PAGE_ADDRESS, GREETING, code, fold, mix, stamp};
use serial::{receive, send};

global_asm!(include_str!("start.s"), main = sym main);

const GENERATION_ID: u64 = 0xD_F000;
const SLEEP_PORT: u16 = 0x600;

fn load<T>(address: u64) -> T {
    // SAFETY: all of memory is mapped to itself, and callers name no address that holds Rust values.
    unsafe { with_exposed_provenance_mut::<T>(address as usize).read_volatile() }
}

fn store<T>(address: u64, value: T) {
    // SAFETY: as in `load`.
    unsafe { with_exposed_provenance_mut::<T>(address as usize).write_volatile(value) }
}

fn page_address(page: u64) -> u64 {
    let address = FIRST_PAGE_ADDRESS + page * 4096;
    if address < 3 << 30 { address } else { address + (1 << 30) }
}

fn write_page(page: u64, word: u64) {
    store(page_address(page), word);
    store(page_address(page) + 4088, word);
}

/// A page whose two ends differ reads as a word that no write leaves.
fn read_page(page: u64) -> u64 {
    let word: u64 = load(page_address(page));
    if word == load::<u64>(page_address(page) + 4088) { word } else { 2 }
}

type Numbers<'a> = &'a mut dyn FnMut() -> u64;

/// The pages that a command names.
struct Pages {
    first: u64,
    count: u64,
    stride: u64,
}

impl Pages {
    fn read(next: Numbers) -> Self {
        Self { first: next(), count: next(), stride: next() }
    }

    fn iter(&self) -> impl Iterator<Item = u64> {
        (0..self.count).map(|n| self.first + n * self.stride)
    }
}

/// Counts how many of `samples` random pages are not as a write with `seed` left them.
fn verify(pages: &Pages, seed: u64, samples: u64, sampler: u64) -> u64 {
    let pick = |n| pages.first + mix(sampler << 32 | n) % pages.count.max(1) * pages.stride;
    (0..samples).map(pick).filter(|&page| read_page(page) != stamp(seed, page)).count() as u64
}

/// Rewrites the pages over and over until there is input, checking each against the round before.
fn churn(pages: &Pages) -> u64 {
    pages.iter().for_each(|page| write_page(page, stamp(1, page)));
    send(0);
    let (mut round, mut wrong) = (1, 0);
    while !serial::has_input() {
        for page in pages.iter() {
            wrong += u64::from(read_page(page) != stamp(round, page));
            write_page(page, stamp(round + 1, page));
        }
        round += 1;
    }
    receive();
    wrong
}

/// Reads test page 0 of a huge page through the last entry of the page tables, which `start.s` leaves empty. The
/// entry is set only if it still is, so the guest never has to flush its TLB.
fn alias(huge_page: u64) -> u64 {
    unsafe extern "C" {
        static alias_entry: u64;
    }
    let entry = (&raw const alias_entry).expose_provenance() as u64;
    if load::<u64>(entry) == 0 {
        store(entry, page_address(512 * huge_page) + 0xE7);
    }
    load((8 << 30) - (2 << 20))
}

/// Uses a register that compiled code never does, so its value lives in the vCPU's state alone.
fn swap_register(new: u64) -> u64 {
    let old;
    // SAFETY: nothing else uses the x87 registers.
    unsafe { asm!("movq {old}, mm0", "movq mm0, {new}", old = out(reg) old, new = in(reg) new) };
    old
}

/// Carries out the command whose numbers `next` gives.
fn execute(next: Numbers) -> u64 {
    static PINGS: AtomicU64 = AtomicU64::new(0);
    match next() {
        code::PING => PINGS.fetch_add(1, Ordering::Relaxed) + 1,
        code::WRITE => {
            let (pages, seed) = (Pages::read(next), next());
            pages.iter().for_each(|page| write_page(page, stamp(seed, page)));
            0
        }
        code::SUM => Pages::read(next).iter().map(read_page).fold(0, fold),
        code::VERIFY => verify(&Pages::read(next), next(), next(), next()),
        code::CHURN => churn(&Pages::read(next)),
        code::SWAP_REGISTER => swap_register(next()),
        code::DISK => devices::disk(next(), next(), next(), page_address(next()), next()),
        code::FREE => devices::report_free(page_address(next()), next()),
        code::RANDOM => devices::random(),
        code::NETWORK => devices::network(next() == 1, next(), page_address(next())),
        code::ALIAS => alias(next()),
        code::GENERATION => load(GENERATION_ID),
        // SAFETY: ring 3 may read the counter.
        code::CLOCK => unsafe { core::arch::x86_64::_rdtsc() },
        code::POWER_OFF => {
            serial::write_port(SLEEP_PORT, 5 << 2 | 1 << 5);
            0
        }
        code::CRASH => crash(),
        _ => u64::MAX,
    }
}

extern "C" fn main() -> ! {
    serial::set_up();
    let mut daemon = Daemon::start();
    send(GREETING);
    loop {
        if let Some(daemon) = daemon.as_mut().filter(|daemon| daemon.has_input()) {
            daemon.serve();
        } else if serial::has_input() {
            send(execute(&mut receive));
        } else {
            serial::sleep();
        }
    }
}

fn crash() -> ! {
    // SAFETY: the fault has no handler, so the machine ends.
    unsafe { asm!("ud2", options(noreturn)) }
}

#[panic_handler]
fn on_panic(_: &core::panic::PanicInfo) -> ! {
    crash()
}
