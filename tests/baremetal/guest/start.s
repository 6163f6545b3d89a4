# All that runs in ring 0. Some hosts emulate ring 0 one instruction at a time, so it is a few dozen
# instructions, and every table is made by the assembler.

.text
.global _start
_start:
    lea rsp, [rip + kernel_stack]
    lea rax, [rip + top_table]
    mov cr3, rax
    mov rax, cr4
    or rax, 0x600                   # SSE
    mov cr4, rax
    lgdt [rip + gdt_pointer]

    lea rax, [rip + tss]
    mov [rip + gdt_tss + 2], ax
    shr eax, 16
    mov [rip + gdt_tss + 4], al
    mov ax, 0x38
    ltr ax

.macro gate vector, handler
    lea rax, [rip + \handler]
    mov [rip + idt + 16 * \vector], ax
    mov dword ptr [rip + idt + 16 * \vector + 2], 0x8E000010
    shr eax, 16
    mov [rip + idt + 16 * \vector + 6], ax
.endm
    gate 13, on_protection_fault
    gate 0x24, on_interrupt
    gate 0x27, on_interrupt
    lidt [rip + idt_pointer]

    push 0x2B
    lea rax, [rip + user_stack - 8]
    push rax
    push 0x3002                     # may use ports; interrupts off
    push 0x33
    lea rax, [rip + {main}]
    push rax
    iretq

# Ring 3 may not halt, so its `hlt` comes here, to sleep until the serial port or vsock has input. Any other
# fault has no gate or is no `hlt`, and ends in a triple fault.
on_protection_fault:
    add rsp, 8
    mov rax, [rsp]
    cmp byte ptr [rax], 0xF4
    jne 2f
    inc qword ptr [rsp]
    mov dx, 0x3FD                   # with interrupts off, so that no input slips in before the halt
    in al, dx
    test al, 1
    jnz on_interrupt
    sti
    hlt
    cli
on_interrupt:
    iretq
# The core library names this for unwinding, which never happens.
.global rust_eh_personality
rust_eh_personality:
2:  ud2

.data
.balign 4096
# The first 8 GiB, mapped to themselves in 2 MiB pages that ring 3 may use, already marked accessed and dirty.
top_table:
    .quad middle_table + 0x27
    .zero 4088
middle_table:
.set page, 0
.rept 8
    .quad leaf_tables + 4096 * page + 0x27
    .set page, page + 1
.endr
    .zero 4096 - 64
leaf_tables:
.set page, 0
.rept 4095
    .quad (page << 21) + 0xE7
    .set page, page + 1
.endr
.global alias_entry
alias_entry:
    .quad 0

gdt:
    .quad 0, 0, 0x00AF9B000000FFFF, 0x00CF93000000FFFF
    .quad 0, 0x00CFF3000000FFFF, 0x00AFFB000000FFFF
gdt_tss:
    .quad 0x0000890000000167, 0
gdt_pointer:
    .word 71
    .quad gdt
idt_pointer:
    .word 16 * 0x28 - 1
    .quad idt
.balign 16
tss:
    .long 0
    .quad kernel_stack
    .zero 90
    .word 104
    .zero 256                       # lets ring 3 use the first 2,048 ports, where a host drops IOPL
.balign 16
idt:
    .zero 16 * 0x28
    .zero 512
kernel_stack:

.bss
.balign 16
    .zero 16384
user_stack:
