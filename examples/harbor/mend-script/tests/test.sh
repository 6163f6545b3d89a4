#!/bin/bash
if [ "$(bash /app/total 4 5 33)" = 42 ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
