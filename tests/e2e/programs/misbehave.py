"""Runs on the node's host, and makes a thread of a test's VMM call socket(2), which no list allows."""

import ctypes
import os
import sys
import time

GETREGS, SETREGS, DETACH, SEIZE, INTERRUPT = 12, 13, 17, 0x4206, 0x4207
RAX, ORIG_RAX, RIP = 10, 15, 16
SYS_SOCKET, SYSCALL_BYTES, WAIT_ALL = 41, 2, 0x40000000

thread = int(sys.argv[1])
libc = ctypes.CDLL(None, use_errno=True)
registers = (ctypes.c_long * 27)()


def ptrace(request, data=None):
    if libc.ptrace(request, thread, None, data) < 0:
        raise OSError(ctypes.get_errno(), "ptrace")


while True:
    ptrace(SEIZE)
    ptrace(INTERRUPT)
    os.waitpid(thread, WAIT_ALL)
    ptrace(GETREGS, registers)
    if registers[ORIG_RAX] >= 0:
        break
    ptrace(DETACH)
    time.sleep(0.05)

# It was stopped in a system call: have it run that instruction again, with another number.
registers[RAX], registers[ORIG_RAX], registers[RIP] = SYS_SOCKET, -1, registers[RIP] - SYSCALL_BYTES
ptrace(SETREGS, registers)
ptrace(DETACH)
print("null")
