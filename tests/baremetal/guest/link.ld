ENTRY(_start)
SECTIONS {
    . = 0x100000;
    .text : { *(.text*) }
    .rodata : { *(.rodata*) }
    .data : { *(.data*) *(.got*) }
    .bss : { *(.bss*) }
    /DISCARD/ : { *(.eh_frame*) *(.note*) *(.comment) }
}
