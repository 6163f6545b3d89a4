# The triggers of an image, and of a stage.
FROM base AS tools
RUN echo tool >/tool

FROM triggering AS parent
RUN echo parent >>/out/order
ONBUILD ARG GIVEN
ONBUILD COPY --from=tools /tool /out/
ONBUILD RUN echo trigger of the parent, $GIVEN >>/out/order

FROM parent AS child
RUN echo child >>/out/order

FROM child
RUN echo grandchild >>/out/order
