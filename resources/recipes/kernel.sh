# Debian's cloud kernel, which serves both sandboxes and the emulated node.
# Leaves: vmlinux (the ELF), config, lib/modules, guest-modules and busybox.

cat >fetch.sh <<'HOOK'
set -eu
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
cd "$1/tmp"
image=$(apt-cache depends linux-image-6.12-cloud-amd64 | awk '$1 == "Depends:" { print $2; exit }')
apt-get download "$image"
dpkg-deb --fsys-tarfile linux-image-*.deb | tar -x --keep-directory-symlink -C "$1"
rm linux-image-*.deb
HOOK
# Only the package's files are wanted, not the boot loader's tools that it depends on.
bootstrap packages.tar --variant=extract --include=busybox-static \
    --setup-hook='mkdir -p "$1/tmp"' --extract-hook="$(cat fetch.sh)"
mkdir packages lib
tar -xf packages.tar -C packages --no-same-owner --exclude='./dev/*'
mv packages/lib/modules lib/
mv packages/bin/busybox .
mv packages/boot/config-* config

# The boot header says where the compressed ELF lies; its last four bytes are its length.
image=$(echo packages/boot/vmlinuz-*)
field() { od -An -tu"$2" -j "$1" -N "$2" "$image"; }
dd if="$image" iflag=skip_bytes,count_bytes bs=1M status=none \
    skip=$((($(field 497 1) + 1) * 512 + $(field 584 4))) count=$(($(field 588 4) - 4)) | zstd -dq >vmlinux

# Unpacking a module costs an emulated CPU more than loading it.
find lib/modules -name '*.ko.xz' -print0 | xargs -0 -n 64 -P "$(nproc)" xz -d
depmod -b . "$(ls lib/modules)"
copy_modules "$PWD" guest-modules \
    virtio_mmio virtio_blk vmw_vsock_virtio_transport virtio_net virtio_balloon virtio_rng tcp_diag vmgenid ext4
rm -rf packages packages.tar fetch.sh
