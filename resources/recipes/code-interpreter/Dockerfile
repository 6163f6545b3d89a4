# The template on which the e2b-code-interpreter package's run_code works:
#   aenv build resources/recipes/code-interpreter --name code-interpreter-v1 --probe 49999
FROM template://base
# For example: --build-arg PACKAGES='matplotlib numpy pandas'
ARG PACKAGES=""
RUN [ -z "$PACKAGES" ] || pip install --no-cache-dir $PACKAGES
COPY kernel.py server.py /opt/code-interpreter/
ENV MPLBACKEND=Agg
USER user
WORKDIR /home/user
CMD ["python3", "/opt/code-interpreter/server.py"]
