"""The shop's web application: `GET /orders` lists the orders that have been committed."""

import json
import os
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg2  # type: ignore[import-untyped]


class Shop(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path != "/orders":
            return self.send_error(404)
        database = psycopg2.connect(host="db", user="postgres", password=os.environ["POSTGRES_PASSWORD"])
        with closing(database), database.cursor() as cursor:
            cursor.execute("SELECT item FROM orders ORDER BY id")
            body = json.dumps([item for (item,) in cursor]).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    ThreadingHTTPServer(("", 8000), Shop).serve_forever()
