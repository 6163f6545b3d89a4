# The emulated node's root file system. Input: KERNEL, what the kernel's recipe left.
# Leaves: root.ext4, and the boot-modules that mount it.

bootstrap root.tar --variant=essential \
    --include=ca-certificates,conntrack,curl,e2fsprogs,iproute2,kmod,mount,netbase,nftables \
    --include=procps,python3,socat,strace

customize() {
    echo aenv-node >etc/hostname
    printf '127.0.0.1\tlocalhost aenv-node\n::1\tlocalhost\n' >etc/hosts
    # QEMU's user-mode network answers here.
    echo 'nameserver 10.0.2.3' >etc/resolv.conf
    cp -r "$KERNEL/lib/modules" usr/lib/
    mkdir -p opt/aenv var/lib/aenv
}
make_disk root.tar root.ext4 16G customize
copy_modules "$KERNEL" boot-modules virtio_pci virtio_blk ext4
