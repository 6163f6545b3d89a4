ARG BASE
FROM $BASE
COPY shop.py /app/
RUN python3 -m compileall /app
WORKDIR /app
CMD ["python3", "-m", "shop"]
