#!/bin/bash
if [ "$(cat /app/site/index.html) $(stat -c %a /app/site/token)" = "hello 600" ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
