# What every recipe starts with. `aenv up` runs a recipe in an empty directory, and caches what it
# leaves there under a digest of this file, the recipe and its inputs.
set -euo pipefail
export LC_ALL=C.UTF-8 PATH="$PATH:/usr/sbin:/sbin"
umask 022

# bootstrap TARGET [OPTION...]: Debian 12, from mmdebstrap's default mirrors, or from the apt sources
# (a URL, `deb` lines or a file of them) in AENV_DEBIAN_MIRROR.
bootstrap() {
    local target=$1
    shift
    mmdebstrap --verbose --architectures=amd64 \
        --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
        --aptopt='Acquire::Retries "3"' --aptopt='Acquire::Languages "none"' \
        --dpkgopt='force-unsafe-io' \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
        --dpkgopt='path-exclude=/usr/share/info/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/share/man/man*/*' \
        "$@" bookworm "$target" ${AENV_DEBIAN_MIRROR:+"$AENV_DEBIAN_MIRROR"}
}

# make_disk TAR IMAGE SIZE FUNCTION: an ext4 image of TAR, after FUNCTION has run in the unpacked tree.
make_disk() {
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(fakeroot)
    # fakeroot is a script for sh, which would drop an exported function.
    "${as_root[@]}" bash -euo pipefail -c "$(declare -f "$4")"'
        mkdir tree
        tar -xpf "$1" -C tree --numeric-owner --exclude="./dev/*"
        (cd tree; "$4")
        mke2fs -q -t ext4 -b 4096 -m 0 -E lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0 -d tree "$2" "$3"
        rm -rf tree "$1"' make_disk "$@"
}

# copy_modules KERNEL DIRECTORY MODULE...: the modules and all that they need, unpacked, and named so
# that they sort in the order in which they must be loaded.
copy_modules() {
    local kernel=$1 directory=$2 count=10 path
    shift 2
    mkdir -p "$directory"
    modprobe -C /dev/null -d "$kernel" -S "$(ls "$kernel/lib/modules")" --show-depends -a "$@" |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r path; do
            cp "$path" "$directory/$((count++))-${path##*/}"
        done
}
