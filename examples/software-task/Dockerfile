# E2B's default image, which is the node's own `base`: Debian with Python, pip and git.
FROM e2bdev/base

ADD cachetools-5.5.2.tar.gz /task/
WORKDIR /task/cachetools-5.5.2
RUN pip install --no-index --no-build-isolation --editable .
