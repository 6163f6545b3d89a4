#!/bin/bash
exec 3<>/dev/tcp/prices/80
printf 'GET /price HTTP/1.0\r\n\r\n' >&3
sed -n '$p' <&3 >/app/answer
