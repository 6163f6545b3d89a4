# ADD of what a server has.
FROM base
ARG SERVER CHECKSUM
WORKDIR /out
ADD $SERVER/a.txt $SERVER/bundle.tar.gz?query downloaded/
ADD --chown=app --chmod=644 $SERVER/a.txt renamed
ADD --checksum=$CHECKSUM $SERVER/a.txt checked
ADD $SERVER/smart/project.git latest
ADD $SERVER/smart/project.git#v1:docs tagged
