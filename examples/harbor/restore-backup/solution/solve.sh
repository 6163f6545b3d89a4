#!/bin/bash
mkdir /app/site
tar -xzf "$BACKUP" -C /app/site
chmod 600 /app/site/token
