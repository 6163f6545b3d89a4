# The read-only disk from which sandboxes load the default kernel's modules.
# Input: KERNEL, what the kernel's recipe left. Leaves: modules.ext4, which `aenv up` turns into a layer.

mkdir -p tree/lib tree/tools
cp -r "$KERNEL/lib/modules" tree/lib/
cp "$KERNEL/busybox" tree/tools/

# The kernel runs ./modprobe on any image, so it brings its own shell, loader and libraries.
# The guest daemon mounts the disk at /dev/.modules.
kmod=$(command -v kmod)
cp -L "$kmod" tree/tools/modprobe
ldd "$kmod" | grep -o '/[^ ]*' | xargs cp -L -t tree/tools
cat >tree/modprobe <<'SCRIPT'
#!/dev/.modules/tools/busybox sh
tools=/dev/.modules/tools
exec $tools/ld-linux-x86-64.so.2 --inhibit-cache --library-path $tools $tools/modprobe --dirname /dev/.modules "$@"
SCRIPT
chmod 755 tree/modprobe

files=$(find tree | wc -l)
kibibytes=$(du -sk --apparent-size tree | cut -f1)
# Without fakeroot, the files would belong to an ordinary account, which in a sandbox is someone else.
as_root=()
[ "$(id -u)" = 0 ] || as_root=(fakeroot)
"${as_root[@]}" mke2fs -q -t ext4 -b 4096 -m 0 -O ^has_journal,^resize_inode -N $((files + 100)) -d tree modules.ext4 \
    $((kibibytes + 4 * files + 2048))k
rm -r tree
