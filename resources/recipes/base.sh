# The disk of the template `base`. Leaves: base.ext4, which `aenv up` turns into a layer.

bootstrap base.tar --variant=apt \
    --include=ca-certificates,curl,git,iproute2,less,netbase,passwd,procps,sudo \
    --include=e2fsprogs,fuse3,iptables,iputils-ping,kmod,mount,nftables \
    --include=jq,nano,patch,socat,unzip,vim-tiny,wget,xz-utils \
    --include=python3,python3-pip,python-is-python3 \
    --customize-hook='chroot "$1" useradd --create-home --uid 1000 --groups sudo --shell /bin/bash user'

customize() {
    echo sandbox >etc/hostname
    printf '127.0.0.1\tlocalhost sandbox\n::1\tlocalhost ip6-localhost ip6-loopback\n' >etc/hosts
    : >etc/resolv.conf
    # Each node's first boot makes one.
    rm -f etc/machine-id
    echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >etc/sudoers.d/user
    chmod 440 etc/sudoers.d/user

    # Every command starts a login shell. Debian's profile would run `id` and discard the caller's PATH.
    cat >etc/profile <<'PROFILE'
if [ "${PS1-}" ] && [ "${BASH-}" ]; then
    . /etc/bash.bashrc
fi
for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then
        . "$script"
    fi
done
unset script
PROFILE
    printf 'if [ "${BASH-}" ] && [ -f ~/.bashrc ]; then\n    . ~/.bashrc\nfi\n' >root/.profile

    # Code written for E2B installs packages as `user`, outside any virtual environment.
    rm usr/lib/python3*/EXTERNALLY-MANAGED
    mkdir code
    find code usr/local -type d -exec chmod 777 {} +
}
make_disk base.tar base.ext4 16G customize
