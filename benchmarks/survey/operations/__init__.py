"""The list of operations, one table for each interface."""

from benchmarks.survey.operations import adapters, admin, hosts, store

OPERATIONS = [*store.TABLE, *hosts.TABLE, *adapters.TABLE, *admin.TABLE]

_PLUGINS = "It edits or reads a configuration file, and opens no store."
_ACCESSOR = "It touches no database."

UNTIMED = {
    "store.cursor_at": _ACCESSOR,
    "store.consumers.state": _ACCESSOR,
    "state.step": _ACCESSOR,
    "store.calls.ending": "It makes the operation that `store.calls.end` writes.",
    "attempt.renewing": "It calls `attempt.renew` on a timer.",
    "worker.run": "It never ends. Each of its rounds is a `worker.run_once`.",
    "worker.stop": _ACCESSOR,
    "session.close": _ACCESSOR,
    "session.resume": "It is `host.resume` around a run of the SDK.",
    "transcript serve": "It never ends. Each of its pages is timed.",
    "transcript mcp": "It never ends. Each of its tools is timed.",
    "transcript openclaw install": "It runs OpenClaw's own installer.",
    **{
        f"transcript plugins {verb}": _PLUGINS
        for verb in ("list", "install", "enable", "disable", "select", "uninstall")
    },
}
