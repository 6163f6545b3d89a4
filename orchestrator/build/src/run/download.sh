#!/bin/sh
# Downloads $URL as $DIRECTORY/file, and checks it against $SHA256 unless that is empty.
set -eu
mkdir "$DIRECTORY"
cd "$DIRECTORY"
# curl sends an empty header nowhere, and this one to no other host.
curl --fail --silent --show-error --location --globoff --remote-time --retry 3 --proto =http,https \
    --header "Authorization:${AUTHORIZATION:+ $AUTHORIZATION}" --output file --url "$URL"
touch -a file
chmod 600 file
if [ -n "$SHA256" ] && ! echo "$SHA256  file" | sha256sum --check --status; then
    echo "its checksum is sha256:$(sha256sum <file | cut -c -64), not sha256:$SHA256"
    exit 1
fi
