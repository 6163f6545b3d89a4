#!/bin/sh
# Installs aenv from a release: all of it on x86-64 Linux, and the client commands elsewhere.
#
#   sh install.sh [URL | DIRECTORY]    where the release's files are
#   PREFIX=~/.local sh install.sh      in place of /usr/local
set -eu
# The copy in a release has its own address here.
release=${1:-}
prefix=${PREFIX:-/usr/local}
fail() {
    echo "install.sh: $1" >&2
    exit 1
}
[ -n "$release" ] || fail "give the URL or the directory of a release"

case $(uname -sm) in
"Linux x86_64") name=aenv-x86_64-linux.tar.gz ;;
"Linux aarch64") name=aenv-aarch64-linux.tar.gz ;;
"Darwin arm64") name=aenv-aarch64-macos.tar.gz ;;
*) fail "no release is built for $(uname -sm); cargo can build the client commands" ;;
esac
if ! mkdir -p "$prefix/bin" 2>/dev/null || [ ! -w "$prefix/bin" ]; then
    fail "cannot write to $prefix: run this as root, or set PREFIX"
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for file in "$name" SHA256SUMS; do
    if [ -d "$release" ]; then
        cp "$release/$file" "$work"
    else
        curl --fail --silent --show-error --location --output "$work/$file" "${release%/}/$file"
    fi || fail "cannot get $file from $release"
done
sum=$(cd "$work" && { sha256sum "$name" 2>/dev/null || shasum -a 256 "$name"; })
grep -qxF "$sum" "$work/SHA256SUMS" || fail "$name does not match its checksum; nothing was installed"

tar -xzf "$work/$name" -C "$prefix" --strip-components=1 --no-same-owner
echo "Installed $("$prefix/bin/aenv" --version) in $prefix."
if [ -x "$prefix/bin/aenv-server" ]; then
    echo "Next: \`aenv doctor\` says what this host lacks, and \`aenv up\` starts a node."
fi
