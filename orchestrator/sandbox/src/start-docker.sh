#!/bin/sh
# Starts Docker's two daemons, as their systemd units would, and returns once Docker answers.

# start NAME TEXT OPTION...: returns once TEXT is in its log.
start() {
    name=$1 text=$2 log=/var/log/$1.log
    shift 2
    : >"$log"
    setsid "$name" "$@" </dev/null >>"$log" 2>&1 &
    until grep -q "$text" "$log"; do
        kill -0 $! 2>/dev/null || { tail -n 5 "$log"; exit 1; }
        sleep 0.2
    done
}

start containerd 'successfully booted'
start dockerd 'API listen' --containerd /run/containerd/containerd.sock
