# RUN's mounts.
FROM base AS made
RUN mkdir -p /made/tree && echo one >/made/tree/one && ln -s /made/tree /made/absolute

FROM base
ARG WHERE=/mnt/variable
WORKDIR /out
RUN --mount=type=cache,target=/cache --mount=type=cache,id=owned,target=/owned,uid=1000,gid=50,mode=0750 \
    echo cached >/cache/file && stat -c '%a %u:%g' /owned >cache-owner
RUN --mount=type=cache,id=/cache,target=$WHERE,sharing=locked cp $WHERE/file from-cache
RUN --mount=target=/context --mount=type=bind,source=a.txt,target=single --mount=source=src,dst=/src,rw \
    ls /context | grep log >context && cat single >from-context && ! touch /context/new && rm /src/main.c && ls /src >changed
RUN --mount=from=made,source=/made/tree,target=/stage --mount=from=other,target=/image \
    --mount=from=made,source=/made,target=/written,rw \
    rm /written/tree/one && cat /stage/one /image/etc/flavour >from-stages
RUN --mount=type=tmpfs,target=/scratch touch /scratch/gone && stat -f -c %T /scratch >tmpfs
RUN --mount=type=secret,id=token --mount=type=secret,id=key,target=/key,uid=1000,mode=0440 \
    --mount=type=secret,id=absent \
    sha256sum </run/secrets/token >secret && stat -c '%a %u:%g' /run/secrets/token /key >>secret \
    && ! test -e /run/secrets/absent
COPY --from=made /made/tree/one still-there
