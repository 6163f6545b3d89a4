# From what `docker inspect` says of a project's containers, a line for each: VERDICT;ID;PID;PORTS;MESSAGE.
#
#   failed     it will not become ready
#   waiting    it may
#   unstarted  it has not run since `$since`, perhaps because it depends on one of the others
#   unchecked  it runs and has no health check, so its published TCP ports must tell
#   ready      it is healthy, or it has done its job and exited with 0
#
# The lines are in that order.

def seconds: sub("\\.[0-9]*"; "") | if startswith("0001") then 0 else fromdate end;

def last_check:
    (.State.Health.Log // [] | last) as $check
    | if $check then "; its last health check gave status \($check.ExitCode): \($check.Output[-300:])" else "" end;

def ending:
    if .State.OOMKilled then "ran out of memory (see --memory, and the service's own limit)"
    else "exited with status \(.State.ExitCode)" end;

def ports: [.HostConfig.PortBindings // {} | keys[] | select(endswith("/tcp")) | rtrimstr("/tcp")];

# Many services rely on a restart policy to outlast the start of another. Ten restarts take about 100 s.
def verdict:
    .State as $state
    | if ($state.Running | not) and $state.Error != "" then ["failed", "could not start: \($state.Error)"]
    elif ($state.StartedAt | seconds) < $since and ($state.Running | not) then ["unstarted", "has not started"]
    elif $state.Restarting or ($state.Running | not) then
        if $state.ExitCode == 0 then ["ready", ""]
        elif ($state.Restarting | not) then ["failed", ending]
        elif .RestartCount >= 10 then ["failed", "\(ending), after \(.RestartCount) restarts"]
        else ["waiting", "\(ending), and is restarting"] end
    elif $state.Health.Status == "unhealthy" then ["failed", "is unhealthy\(last_check)"]
    elif $state.Health.Status == "starting" then ["waiting", "is not yet healthy\(last_check)"]
    elif $state.Health.Status == "healthy" then ["ready", ""]
    elif .RestartCount > 0 and now - ($state.StartedAt | seconds) < 10 then ["waiting", "keeps restarting"]
    elif ports != [] then ["unchecked", "listens on no port that it publishes"]
    else ["ready", ""] end;

map(
    verdict as [$verdict, $what]
    | "service \(.Config.Labels["com.docker.compose.service"]) \($what)" as $message
    | [$verdict, .Id, .State.Pid, (ports | join(" ")), ($message | gsub("\\s+"; " ") | rtrimstr(" "))]
)
| sort_by({failed: 0, waiting: 1, unstarted: 2, unchecked: 3, ready: 4}[.[0]])[]
| map(tostring)
| join(";")
