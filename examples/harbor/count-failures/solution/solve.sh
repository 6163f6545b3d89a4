#!/bin/bash
grep -c ' 5[0-9][0-9]$' /app/requests.log >/app/answer
