# The disk that carries sandboxes' kernel, modules and base layer into the emulated node.
# Inputs: KERNEL, MODULES and BASE, what those recipes left. Leaves: images.ext4.

mkdir tree
cp -p "$KERNEL/vmlinux" "$MODULES/modules.layer" "$BASE/base.layer" tree/
mke2fs -q -t ext4 -b 4096 -O ^has_journal -N 64 -d tree images.ext4 4G
rm -r tree
