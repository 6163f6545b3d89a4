# syntax=docker/dockerfile:1
# Variables, here-documents and the configuration.
ARG IMAGE=base
ARG GLOBAL=global HIDDEN=hidden
FROM ${IMAGE} AS first
ARG INHERITED=1
ENV KEPT=first
CMD ["from", "the", "parent"]

FROM --platform=$BUILDPLATFORM first
ARG GLOBAL
ARG GIVEN=default
ARG UNSET
ARG TARGETOS TARGETARCH
ARG VERSION=3.11.2 WORD=foobarbaz EMPTY=
ARG SHADOWED=argument
ENV SHADOWED=variable
ENV ONE=1 TWO="two  words" THREE=three\ words FOUR='$ONE' FIVE=\$ONE
ENV ONE=2 BEFORE=$ONE
ENV LEGACY a value with "quotes" and $ONE
ENV DEFAULTS=${UNSET:-a}${EMPTY:-b}${ONE:+d}${UNSET:+e} \
    # A comment within an instruction.

    TRIMMED="${VERSION%.*} ${VERSION%%.*} ${VERSION#*.} ${VERSION##*.}" \
    REPLACED="${WORD/ba/fo} ${WORD//ba/fo} ${VERSION//./-}" \
    PATH=/opt/bin:$PATH
workdir /out/relative
WORKDIR ../$GLOBAL/./deep/
RUN for name in INHERITED KEPT GLOBAL HIDDEN GIVEN UNSET TARGETOS TARGETARCH SHADOWED FLAVOUR FTP_PROXY; do \
        eval "echo $name=\${$name-unset}"; \
    done >variables
RUN ["/bin/sh", "-c", "echo \"$0\" $PWD >exec-form", "$ONE"]
RUN <<EOF
echo "$ONE" >script
# A comment for the shell.

echo $((1 + 2)) >>script
EOF
RUN cat <<ONE >expanded && cat <<-"TWO" >verbatim
FROM $ONE \$ONE
ONE
	RUN $ONE
	TWO
COPY <<FIRST <<'SECOND' inline/
"$ONE" '${TWO}' \$ONE
FIRST
"$ONE" \n
SECOND
COPY --chmod=755 <<-EOF /out/named
	indented $GIVEN
	EOF
SHELL ["/bin/env", "THROUGH=shell", "/bin/sh", "-c"]
RUN echo $THROUGH >shell
USER app:staff
WORKDIR /out/owned/by/app
RUN echo $(id -u) $(id -G) $HOME >account
USER app
RUN echo $(id -u) $(id -G) $HOME >>account
LABEL plain=value "with space"="$TWO" inherited=replaced
EXPOSE 80 53/udp
VOLUME /out/volume /out/other
VOLUME ["/out/listed"]
STOPSIGNAL SIGINT
HEALTHCHECK --interval=1m30s --timeout=0.5s --start-period=5s --retries=4 CMD test -e /out
ONBUILD RUN echo later
ENTRYPOINT ["/bin/sleep", "1000"]
