# What buildah lacks, or does otherwise than Docker.
FROM base AS made
RUN mkdir /made && mknod -m 640 /made/null c 1 3 && mkfifo /made/fifo && echo seed >/made/seed

FROM scratch AS bare
COPY a.txt /

FROM base
ARG FLAVOUR=argument MODE=go-r
WORKDIR /out
RUN cat >spaced << 'EOF'
FROM $FLAVOUR
EOF
RUN <<'EOF'
#!/bin/awk -f
BEGIN { print ENVIRON["FLAVOUR"] >"program" }
EOF
RUN --network=none --security=insecure ls /sys/class/net >offline && ping -c 1 127.0.0.1
RUN --mount=type=tmpfs,target=/small,size=1m --mount=type=ssh --device=none \
    ls /sys/class/net | grep -x eth0 >online && ! dd if=/dev/zero of=/small/large bs=1M count=2 \
    && mkdir -p real layered/directory && ln -s real link && ln -s real/target file-link && chmod 700 layered
COPY --chmod=u=rwX,go=rX src/run.sh src/sub symbolic/
COPY --chmod=$MODE --chown=nobody:staff a.txt private
COPY --link a.txt link/
COPY --link a.txt layered/directory
COPY a.txt file-link
COPY a.txt b.md last
COPY --exclude=a* --exclude=*space* *.txt b.md excluded/
COPY special special/
ADD --unpack=false bundle.tar.gz packed/
ADD --chown=app bundle.tar.gz chowned/
COPY --from=bare / bare/
COPY --from=made /made nodes/
RUN --mount=type=cache,from=made,source=/made,target=/seeded cp /seeded/seed . && stat -c %t:%T nodes/null >numbers
