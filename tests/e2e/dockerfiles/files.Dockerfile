# COPY and ADD, from the context and from other stages.
FROM base AS made
RUN mkdir -p /made/tree/deep /made/empty && cd /made && echo one >tree/one && ln tree/one tree/deep/same \
    && echo tool >tool && chown 7:8 tool tree/deep && chmod 4750 tool && chmod 2770 tree/deep \
    && ln -s /made/tree absolute && ln -s nowhere tree/dangling && echo conf >tree/deep/a.conf

FROM base AS unused
RUN false

FROM base
RUN mkdir -p /out/existing/sub /out/real && chown -R 3:3 /out/existing && ln -s real /out/through
WORKDIR /out
COPY a.txt renamed
COPY a.txt b.md existing
COPY src tree
COPY . all/
COPY *.txt sr?/sub/*.c none* wildcards/
COPY ["with space.txt", "arr[[]0].txt", "listed/"]
COPY link-to-file link-to-src/main.c ../../a.txt followed/
COPY a.txt through/
COPY --chown=app:staff src owned/names/
COPY --chown=55 --chmod=640 a.txt real/numbers
COPY --link src/sub linked/
COPY --parents src/sub/*.c ./a.txt parents/
COPY --parents src/./sub/util.c pivot/
COPY --exclude=*.c --exclude=sub/*.h src excluded/
ADD bundle.tar.gz unpacked/
ADD a.txt not-an-archive.tar added/
COPY bundle.tar.gz packed/
COPY --from=made /made stage/
COPY --from=0 /made/absolute /made/to* followed-in-stage/
COPY --from=made --chown=app made/tool chowned
COPY --from=made --parents /made/./**/*.conf stage-parents/
COPY --from=other /etc/flavour image/
COPY --from=named note named/
