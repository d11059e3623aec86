"""`ginrail export`."""

import json
from typing import Any

from absl.flags import EnumParser

from ginrail.cli.arguments import CHECKPOINT, JSON, Flag

USAGE = "ginrail export RUN --output=DIR [--format=hf] [--dtype=TYPE] [--checkpoint=best]"
FLAGS = [
    *CHECKPOINT,
    Flag("output=DIR", "A new or empty folder."),
    Flag("format=ginrail|hf", "hf is for transformers.", "ginrail", EnumParser(["ginrail", "hf"])),
    Flag("adapter_only", "With hf: write the LoRA adapter alone, for peft."),
    Flag(
        "dtype=float32|bfloat16|float16",
        "With hf: of the weights. By default the base model's, or float32.",
        parser=EnumParser(["float32", "bfloat16", "float16"]),
    ),
    JSON,
]


def run(flags: Any, name: str) -> None:
    from ginrail.inference.model import TrainedModel, export_stored

    result = {"output": flags.output}

    def write(model: TrainedModel) -> None:
        if dtype := model.export(flags.output, flags.format, flags.adapter_only, flags.dtype):
            result["dtype"] = dtype

    step = export_stored(
        write, name, flags.checkpoint, flags.gin_param, flags.trust_code, flags.accept_changes
    )
    said = f"Exported step {step} to {flags.output}"
    said += f", in {result['dtype']}" if "dtype" in result else ""
    print(json.dumps({"step": step, **result}) if flags.json else said)
