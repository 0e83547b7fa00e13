"""Converts the JSON of each older version of the checkpoint to the next."""

import json
from typing import Any


def _to_version_2(state: dict[str, Any]) -> None:
    for job in state["watches"].values():
        job |= {"past_senders": [], "growth": {}}
        for rank in job["ranks"].values():
            rank["joined_at"] = 0.0
        for episode in job["episodes"].values():
            episode["lead_up"] = []


def _to_version_3(state: dict[str, Any]) -> None:
    state |= {"gpus": {}, "doubted_ns": 0, "doubted_until_ns": 0, "quarantine_free_at": 0.0}
    for job in state["roster"]["jobs"].values():
        job["source"] |= dict.fromkeys(("program", "reporter", "job_name", "user"))
        job |= dict.fromkeys(("name", "user", "ending")) | {"nodes": []}
        job |= {"running_launchers": 0, "silent_launchers": 0}
    for sender in state["roster"]["senders"].values():
        sender["is_launcher"] = False
        if job := state["roster"]["jobs"].get(sender["job_id"]):
            job["nodes"].append(sender["node"])
    for job in state["watches"].values():
        job["paces"] = {}
        for each in (*job["ranks"].values(), *job["episodes"].values()):
            each["place"]["program"] = None


_MIGRATIONS = (_to_version_2, _to_version_3)


def migrated(text: bytes, version: int) -> bytes:
    if not (migrations := _MIGRATIONS[version - 1 :]):
        return text
    state = json.loads(text)
    for migrate in migrations:
        migrate(state)
    return json.dumps(state).encode()
