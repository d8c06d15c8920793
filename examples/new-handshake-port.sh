#!/bin/bash
# Prints a handshake_port for an engine that is about to start.
# A connector remembers a peer by its host and handshake port for good, so an engine that comes
# back on its old port can move no KV with the peers that knew it.
# An instance's ranks count up from the port, so it is the first of 16. It goes by the clock, as a
# container keeps no count, and so two starts get the same port about once in a thousand.
set -euo pipefail
echo $((12000 + $(date +%s) % 1000 * 16))
