//! What each kind of thread may call, and why.
//!
//! Within one role a call is either allowed outright or by argument, never both.

use crate::{Allow, Role};

const fn any(call: libc::c_long) -> Allow {
    Allow { call, argument: None }
}

const fn with(call: libc::c_long, index: u8, value: u32) -> Allow {
    Allow { call, argument: Some((index, u32::MAX, value)) }
}

const NONE: u32 = 0;
const WRITE: u32 = 1;
const READ: u32 = 2;

const fn ioctl(direction: u32, kind: u8, number: u8, size: u32) -> Allow {
    with(libc::SYS_ioctl, 1, direction << 30 | size << 16 | (kind as u32) << 8 | number as u32)
}

const fn kvm(direction: u32, number: u8, size: u32) -> Allow {
    ioctl(direction, 0xAE, number, size)
}

const fn never_executable(call: libc::c_long) -> Allow {
    Allow { call, argument: Some((2, libc::PROT_EXEC as u32, 0)) }
}

const fn advice(kind: libc::c_int) -> Allow {
    with(libc::SYS_madvise, 2, kind as u32)
}

/// The allocator, locks, clocks, ending, and interrupting the guest.
const RUNTIME: &[Allow] = &[
    any(libc::SYS_brk),
    never_executable(libc::SYS_mmap),
    never_executable(libc::SYS_mprotect),
    any(libc::SYS_mremap),
    any(libc::SYS_munmap),
    advice(libc::MADV_DONTNEED),
    any(libc::SYS_futex),
    any(libc::SYS_sched_yield),
    any(libc::SYS_clock_gettime),
    any(libc::SYS_restart_syscall),
    any(libc::SYS_rt_sigreturn),
    any(libc::SYS_write),
    any(libc::SYS_close),
    // Builds with debug assertions check a descriptor before they close it.
    with(libc::SYS_fcntl, 1, libc::F_GETFD as u32),
    any(libc::SYS_exit_group),
    kvm(WRITE, 0x61, 8), // KVM_IRQ_LINE
];

const VCPU: &[Allow] = &[
    kvm(NONE, 0x80, 0), // KVM_RUN
    // The serial port refills itself as the guest reads it.
    any(libc::SYS_read),
];

const DEVICES: &[Allow] = &[
    any(libc::SYS_epoll_wait),
    any(libc::SYS_epoll_ctl),
    any(libc::SYS_timerfd_settime),
    any(libc::SYS_read),
    any(libc::SYS_readv),
    any(libc::SYS_writev),
    // Disks; the plain calls serve files on tmpfs, and buffers that are not aligned for direct I/O.
    any(libc::SYS_io_uring_enter),
    any(libc::SYS_preadv),
    any(libc::SYS_pwritev),
    any(libc::SYS_pread64),
    any(libc::SYS_pwrite64),
    // Room for an upper to grow into.
    any(libc::SYS_fstatfs),
    any(libc::SYS_fallocate),
    // vsock streams.
    any(libc::SYS_recvmsg),
    any(libc::SYS_sendto),
    any(libc::SYS_shutdown),
    any(libc::SYS_getrandom),
    // The balloon maps fresh memory over freed pages.
    advice(libc::MADV_DONTFORK),
    ioctl(WRITE, b'T', 208, 4), // TUNSETOFFLOAD
];

const WRITER: &[Allow] = &[
    any(libc::SYS_pwrite64),
    any(libc::SYS_pwritev),
    any(libc::SYS_ftruncate),
    // Huge pages for the layer.
    never_executable(libc::SYS_mmap),
    any(libc::SYS_munmap),
    advice(libc::MADV_COLLAPSE),
    any(libc::SYS_clock_gettime),
    // Children that wait for pages.
    any(libc::SYS_recvmsg),
    any(libc::SYS_sendmsg),
    any(libc::SYS_ppoll),
    any(libc::SYS_read),
    ioctl(READ, 0xAA, 0x02, 16), // UFFDIO_WAKE
];

const WRITER_ENDS: &[Allow] =
    &[any(libc::SYS_close), with(libc::SYS_fcntl, 1, libc::F_GETFD as u32), any(libc::SYS_exit_group)];

const CONTROL: &[Allow] = &[
    // Kernels and layer indexes.
    any(libc::SYS_pread64),
    any(libc::SYS_lseek),
    // A volume's upper is flushed before it is sealed.
    any(libc::SYS_fdatasync),
    // Disk layers on tmpfs.
    with(libc::SYS_fcntl, 1, libc::F_GET_SEALS as u32),
    with(libc::SYS_fcntl, 1, libc::F_DUPFD_CLOEXEC as u32),
    any(libc::SYS_getrandom),
    any(libc::SYS_epoll_ctl),
    with(libc::SYS_io_uring_register, 1, 6), // IORING_REGISTER_FILES_UPDATE
    ioctl(WRITE, b'T', 216, 4),              // TUNSETVNETHDRSZ
    // Guest memory.
    advice(libc::MADV_HUGEPAGE),
    advice(libc::MADV_DOFORK),
    advice(libc::MADV_DONTFORK),
    advice(libc::MADV_POPULATE_READ),
    advice(libc::MADV_POPULATE_WRITE),
    // The next server.
    any(libc::SYS_accept4),
    // The writer: a plain fork, which then drops descriptors and confines itself further.
    with(libc::SYS_clone, 0, libc::SIGCHLD as u32),
    any(libc::SYS_wait4),
    any(libc::SYS_close_range),
    with(libc::SYS_prctl, 0, libc::PR_SET_NO_NEW_PRIVS as u32),
    with(libc::SYS_seccomp, 0, libc::SECCOMP_SET_MODE_FILTER),
    kvm(WRITE, 0x42, 16),         // KVM_GET_DIRTY_LOG
    kvm(READ | WRITE, 0xC0, 24),  // KVM_CLEAR_DIRTY_LOG
    kvm(WRITE, 0x46, 32),         // KVM_SET_USER_MEMORY_REGION, to drop shadow page tables or log dirty pages
    kvm(READ | WRITE, 0x62, 520), // KVM_GET_IRQCHIP
    kvm(READ, 0x63, 520),         // KVM_SET_IRQCHIP
    kvm(WRITE, 0x7B, 48),         // KVM_SET_CLOCK
    kvm(READ, 0x7C, 48),          // KVM_GET_CLOCK
    kvm(READ, 0x81, 144),         // KVM_GET_REGS
    kvm(WRITE, 0x82, 144),        // KVM_SET_REGS
    kvm(READ, 0x83, 312),         // KVM_GET_SREGS
    kvm(WRITE, 0x84, 312),        // KVM_SET_SREGS
    kvm(READ | WRITE, 0x88, 8),   // KVM_GET_MSRS
    kvm(WRITE, 0x89, 8),          // KVM_SET_MSRS
    kvm(READ, 0x8E, 1024),        // KVM_GET_LAPIC
    kvm(WRITE, 0x8F, 1024),       // KVM_SET_LAPIC
    kvm(WRITE, 0x90, 8),          // KVM_SET_CPUID2
    kvm(READ, 0x98, 4),           // KVM_GET_MP_STATE
    kvm(WRITE, 0x99, 4),          // KVM_SET_MP_STATE
    kvm(READ, 0x9F, 64),          // KVM_GET_VCPU_EVENTS
    kvm(WRITE, 0xA0, 64),         // KVM_SET_VCPU_EVENTS
    kvm(READ, 0xA1, 128),         // KVM_GET_DEBUGREGS
    kvm(WRITE, 0xA2, 128),        // KVM_SET_DEBUGREGS
    kvm(NONE, 0xA2, 0),           // KVM_SET_TSC_KHZ
    kvm(READ, 0xA4, 4096),        // KVM_GET_XSAVE
    kvm(WRITE, 0xA5, 4096),       // KVM_SET_XSAVE
    kvm(READ, 0xA6, 392),         // KVM_GET_XCRS
    kvm(WRITE, 0xA7, 392),        // KVM_SET_XCRS
    kvm(READ | WRITE, 0xD5, 64),  // KVM_PRE_FAULT_MEMORY
    kvm(NONE, 0xAD, 0),           // KVM_KVMCLOCK_CTRL
];

pub(crate) fn of(role: Role) -> Vec<Allow> {
    match role {
        Role::Vcpu => [RUNTIME, VCPU].concat(),
        Role::Devices => [RUNTIME, DEVICES].concat(),
        Role::Writer => [WRITER_ENDS, WRITER].concat(),
        Role::Control => {
            // It interrupts vCPUs, and can signal no other process.
            let interrupt = with(libc::SYS_tgkill, 0, std::process::id());
            [RUNTIME, WRITER, CONTROL, &[interrupt]].concat()
        }
    }
}
