#!/bin/bash
# The image's health check. Docker gives it the container's variables but not its flags, so it reads
# those from the running proxy, and has `config` work out the address from them and the file.
# Usage: healthcheck.sh [PID]
set -euo pipefail
[ -z "${MORIIO_PROXY_URL:-}" ] || exec moriio-proxy status --alive

# With `docker run --init`, process 1 is the init, and the proxy's command line ends its own.
mapfile -d '' words < "/proc/${1:-1}/cmdline"
while [[ ${#words[@]} -gt 0 && ${words[0]##*/} != moriio-proxy ]]; do
    words=("${words[@]:1}")
done
# A proxy runs on after its file has been spoilt, and `demo` is no flag. The variables may still do.
settings=$(moriio-proxy config "${words[@]:1}") || exec moriio-proxy status --alive

setting() { sed -n "s/^$1 = //p" <<< "$settings" | tr -d '"[]'; }
host=$(setting host) port=$(setting port)
case $host in
    0.0.0.0) host=127.0.0.1 ;;
    ::) host=::1 ;;
esac
if [ -n "$(setting tls_cert)" ]; then
    # The certificate is for the name that clients call, so this only connects.
    : < "/dev/tcp/$host/$port"
else
    [[ $host != *:* ]] || host=[$host]
    exec moriio-proxy status --alive --url "$host:$port"
fi
