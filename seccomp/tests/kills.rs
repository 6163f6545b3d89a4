//! A confined process lives through what its list allows, and is killed by anything else.

#![allow(unsafe_code, clippy::unwrap_used)]

use aenv_seccomp::{Filter, Role};

/// Whether a process under `role`'s list is killed for making `call`. The arguments are no valid
/// pointers or descriptors, so a call that is let through only fails.
fn is_killed_by(role: Role, call: libc::c_long, arguments: [i64; 3]) -> bool {
    let filter = Filter::new(role).unwrap();
    let mut status = 0;
    // SAFETY: the child makes only system calls, none of which is given memory to write.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            let is_confined = filter.apply().is_ok();
            libc::syscall(call, arguments[0], arguments[1], arguments[2], 0, -1, 0);
            libc::_exit(i32::from(!is_confined));
        }
        assert_eq!(libc::waitpid(child, &raw mut status, 0), child);
    }
    assert!(status == 0 || libc::WTERMSIG(status) == libc::SIGSYS, "status {status:#x}");
    status != 0
}

const ROLES: [Role; 4] = [Role::Control, Role::Vcpu, Role::Devices, Role::Writer];

#[test]
fn no_thread_can_reach_for_anything_new() {
    let forbidden = [
        (libc::SYS_openat, [-1, 0, 0]),
        (libc::SYS_socket, [-1, 0, 0]),
        (libc::SYS_execve, [0, 0, 0]),
        (libc::SYS_io_uring_setup, [0, 0, 0]),
        (libc::SYS_mmap, [0, 0, libc::PROT_EXEC.into()]),
        (libc::SYS_mprotect, [1, 0, libc::PROT_EXEC.into()]),
        (libc::SYS_clone, [(libc::CLONE_NEWUSER | libc::CLONE_FS).into(), 0, 0]),
        (libc::SYS_tgkill, [-1, -1, 0]),
        (libc::SYS_ioctl, [-1, 0xAE01, 0]),      // KVM_CREATE_VM
        (libc::SYS_ioctl, [-1, 0xC020_AA00, 0]), // UFFDIO_REGISTER
    ];
    for role in ROLES {
        for (call, arguments) in forbidden {
            assert!(is_killed_by(role, call, arguments), "{role:?} may make call {call} with {arguments:?}");
        }
    }
}

#[test]
fn each_power_belongs_to_one_kind_of_thread() {
    let powers = [
        (Role::Vcpu, libc::SYS_ioctl, [-1, 0xAE80, 0]), // KVM_RUN
        (Role::Devices, libc::SYS_io_uring_enter, [-1, 0, 0]),
        (Role::Control, libc::SYS_ioctl, [-1, 0x4090_AE82, 0]), // KVM_SET_REGS
        (Role::Control, libc::SYS_clone, [libc::SIGCHLD.into(), 0, 0]),
    ];
    for (owner, call, arguments) in powers {
        for role in ROLES {
            assert_eq!(is_killed_by(role, call, arguments), role != owner, "{role:?}, call {call}");
        }
    }
}
