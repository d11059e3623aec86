"""Which conversations can't be taught, and telling the user."""

import json
from typing import Any

import numpy as np

from ginrail.data.formats import cache
from ginrail.data.preparation.chats import messages
from ginrail.data.preparation.chats.conversations import ChatFiles
from ginrail.data.preparation.findings import Findings
from ginrail.data.preparation.records import Records

TOO_LONG = "too_long"


def taught(
    source: ChatFiles,
    records: Records,
    arrays: dict[str, np.ndarray],
    owners: np.ndarray,
    limit: int,
    findings: Findings,
) -> tuple[np.ndarray, str]:
    """Which records can be taught, and a phrase for the summary that counts those too long.

    `arrays` are those of `Encode`, and `owners` has the record of each sequence in them.
    """
    is_long, is_scored = (np.bincount(owners, arrays[x]) > 0 for x in ("is_cut", "is_scored"))
    findings.lengths(arrays["uncut"])
    if count := int((~is_scored & ~is_long).sum()):
        findings.notes.append(f"{count:,} conversations have no reply to teach, and are left out.")
    note_empty_turns(findings, records)
    if not (count := int(is_long.sum())):
        return is_scored, ""
    if source.is_lenient:
        findings.notes.append(f"{count:,} conversations are cut short. Raise Chat.seq_len.")
        return is_scored, ""
    first = records.where(int(is_long.argmax()))
    found = f"{count:,} of {len(records):,} conversations have over {limit:,} tokens"
    owner = source.reader.owner
    remedy = f"raise {owner}.seq_len (SEQ_LEN), if the model takes more"
    if count > len(records) / 2 and TOO_LONG not in source.leave_out:
        findings.faults.append(
            f"{found}, the first at {first}. Add '{TOO_LONG}' to {owner}.leave_out to train on "
            f"the others, or {remedy}."
        )
    else:
        findings.notes.append(
            f"{found}, and are left out, the first at {first}. To keep them, {remedy}."
        )
    return is_scored & ~is_long, f", leaving out {count:,} of over {limit:,} tokens"


def note_empty_turns(findings: Findings, records: Records) -> None:
    def has_empty(conversation: dict[str, Any]) -> bool:
        turns = conversation["messages"] + conversation.get("rejected", [])
        return any(map(messages.is_empty, turns))

    def find() -> dict[str, Any]:
        found = [
            index
            for block in records.blocks()
            for index, values in enumerate(block.values(), block.first)
            if has_empty(json.loads(values[0]))
        ]
        return {"count": len(found), "first": records.where(found[0])} if found else {}

    # Apart from tokenising, since every array of that goes into the data's fingerprint.
    if empty := cache.cached_facts("empty turns", None, find, records.entry):
        findings.notes.append(
            f"{empty['count']:,} conversations have an empty prompt or reply, the first at "
            f"{empty['first']}. Fill them in, or drop them."
        )
